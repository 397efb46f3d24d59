"""`jaxrl record`."""

import io

import numpy as np

from jaxrl.cli.eval import add_play_flags, read_play_flags
from jaxrl.cli.parsing import Parser
from jaxrl.core.errors import ConfigError
from jaxrl.experiments.videos.files import video_file
from jaxrl.experiments.videos.recording import checked_fps, record
from jaxrl.runs.loading import load_policy
from jaxrl.runs.store.paths import as_file, write_whole
from jaxrl.training.evaluation import scoring_key


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="jaxrl record",
        description="Film a run's policy, with its attention maps or its goal if it has them.",
    )
    add_play_flags(parser, num_episodes=1)
    add = parser.add_argument
    add("--output", "-o", default="policy.gif", metavar="FILE", help="GIF or MP4 [policy.gif]")
    add("--max-steps", type=int, default=1000, metavar="N", help="in all [1000]")
    add("--fps", type=int, default=15, metavar="N", help="[15]")
    add("--arrays", metavar="FILE.npz", help="also save the frames, rewards, maps and goals")
    flags = parser.parse_args(argv)
    file, fps = video_file(flags.output), checked_fps(flags.fps)
    arrays = None if flags.arrays is None else as_file(flags.arrays, "--arrays")
    if arrays is not None and arrays.suffix != ".npz":
        raise ConfigError(f"--arrays is {flags.arrays!r}, but must end in .npz")
    envs, seed, count = read_play_flags(flags)

    env, options = envs[""]
    recording = record(
        load_policy(flags.run, checkpoint=flags.checkpoint),
        env,
        scoring_key(seed),
        num_episodes=count,
        max_steps=flags.max_steps,
        greedy=flags.greedy,
        env_options=options,
    )
    recording.save(file, fps=fps)
    if arrays is not None:
        present = {name: x for name, x in vars(recording).items() if x is not None}
        np.savez_compressed(buffer := io.BytesIO(), **present)
        write_whole(arrays, buffer.getvalue())
    total = recording.rewards.sum()
    print(f"saved {len(recording.frames)} frames, with a total reward of {total:.2f}, in {file}")
