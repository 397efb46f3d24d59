"""`jaxrl collect`."""

import numpy as np

from jaxrl.cli.eval import add_play_flags, read_play_flags
from jaxrl.cli.parsing import Parser
from jaxrl.runs.loading import load_policy
from jaxrl.training.data.collecting import collect
from jaxrl.training.evaluation import scoring_key


def main(argv: list[str]) -> None:
    parser = Parser(prog="jaxrl collect", description="Record a run's policy as a Minari dataset.")
    add_play_flags(parser, num_episodes=100)
    parser.add_argument("--dataset", required=True, metavar="ID", help="such as cartpole/expert-v0")
    flags = parser.parse_args(argv)
    envs, seed, count = read_play_flags(flags)
    env, options = envs[""]
    episodes = collect(
        load_policy(flags.run, checkpoint=flags.checkpoint),
        env,
        scoring_key(seed),
        num_episodes=count,
        dataset=flags.dataset,
        greedy=flags.greedy,
        env_options=options,
    )
    steps = sum(len(x["rewards"]) for x in episodes)
    mean = np.mean([x["rewards"].sum() for x in episodes])
    print(f"saved {len(episodes)} episodes, of {steps:,} steps in all and a return of {mean:.2f}")
