"""`record`: play a policy, and keep what it saw, attended to and aimed at."""

import dataclasses
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import missing_extra
from jaxrl.envs.hosted import refuse_tracing
from jaxrl.experiments.videos.files import video_file, write_video
from jaxrl.networks.attention import Attention
from jaxrl.networks.building import check_params
from jaxrl.networks.policy import Policy
from jaxrl.training import evaluation
from jaxrl.training.runners.streams import as_key, origin_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recording:
    """`N` frames of play, each episode's final one included, as NumPy arrays."""

    frames: np.ndarray  # uint8 [N, height, width, 3], with nothing drawn over them
    rewards: np.ndarray  # [N], the raw reward that came with each frame
    first: np.ndarray  # [N], whether it opens an episode
    attention: np.ndarray | None  # [N, heads, h, w], of the attention network
    goals: np.ndarray | None  # [N, W, H], true at the `goal` of a policy that has one

    def pictures(self) -> Iterator[np.ndarray]:
        """The frames of the video: enlarged, with the goal marked and a panel for each head."""
        from jaxrl.experiments.videos.overlays import compose

        for index, frame in enumerate(self.frames):
            maps, goal = (None if x is None else x[index] for x in (self.attention, self.goals))
            yield compose(frame, maps, goal)

    def save(self, output: str | os.PathLike[str], *, fps: int = 15) -> None:
        """Write a GIF or an MP4."""
        write_video(video_file(output), self.pictures(), checked_fps(fps))


def checked_fps(fps: int) -> int:
    return checked("fps", fps, int, at_least=1, at_most=240)


def record(
    policy: Policy,
    env: Any,
    key: PRNGKeyArray,
    *,
    num_episodes: int = 1,
    max_steps: int = 1000,
    greedy: bool = False,
    env_options: Mapping[str, Any] | None = None,
) -> Recording:
    """Play `num_episodes`, or `max_steps` in all if that is fewer. The rest is as in `evaluate`."""
    check_params(policy)
    refuse_tracing("record", policy, key)
    episodes = checked("num_episodes", num_episodes, int, at_least=1)
    max_steps = checked("max_steps", max_steps, int, at_least=1)
    greedy, origin = checked("greedy", greedy, bool), origin_of(as_key(key))
    if importlib.util.find_spec("PIL") is None:
        raise missing_extra("recording", "video")
    from jaxrl.experiments.videos.cameras import filming

    has_maps = isinstance(policy.network, Attention)
    policy, adapted = evaluation.placed(policy, env, env_options)
    acting = evaluation.Acting(policy, origin, adapted.spec, greedy)
    rows: list[tuple[Any, ...]] = []
    with filming(adapted, acting, has_maps=has_maps) as (pool, look):
        now, carry = pool.reset(), acting.carries(1)
        for position in range(max_steps + 1):
            action, carry = acting.act_on_host(now, carry, position)
            one = jax.tree.map(lambda x: x[0], jax.device_get(carry))
            maps = policy.attention(one) if has_maps else None
            goal = policy.goal(one) if hasattr(policy, "goal") else None
            if goal is not None and now.last[0]:
                goal = rows[-1][-1]  # the one that it ended on, and not one that it never tried
            rows.append((look(now), now.raw_reward[0], now.first[0], maps, goal))
            episodes -= int(now.last[0])
            if episodes == 0 or position == max_steps:
                break
            now = pool.step(action)
    columns = (None if x[0] is None else np.stack(x) for x in zip(*rows, strict=True))
    return Recording(**dict(zip(Recording.__annotations__, columns, strict=True)))  # type: ignore[arg-type]
