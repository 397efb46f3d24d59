"""`collect`: recording a policy's episodes, to learn from later."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.records import UNENDED
from jaxrl.core.spaces import named
from jaxrl.envs.hosted import refuse_tracing
from jaxrl.networks.building import check_params
from jaxrl.networks.joint import JointPolicy
from jaxrl.networks.policy import Policy
from jaxrl.training import evaluation
from jaxrl.training.data import minari_use
from jaxrl.training.data.episodes import FIELDS
from jaxrl.training.runners.streams import as_key, origin_of


def collect(
    policy: Policy,
    env: Any,
    key: PRNGKeyArray,
    *,
    num_episodes: int = 100,
    dataset: str | None = None,
    greedy: bool = False,
    env_options: Mapping[str, Any] | None = None,
    max_steps: int = evaluation.MAX_STEPS,
) -> list[dict[str, Any]]:
    """Play as `evaluate` does, and return the episodes in the form that `dataset=` takes.

    With `dataset`, they are also written as the new local Minari dataset of that id. Their rewards
    are those that `evaluate` adds up, and one that reaches `max_steps` is truncated there.
    """
    check_params(policy)
    if isinstance(policy, JointPolicy):
        raise ConfigError("policy plays several agents, and a dataset holds one's; use record")
    refuse_tracing("collect", policy, key)
    count = checked("num_episodes", num_episodes, int, at_least=1, at_most=evaluation.MOST_EPISODES)
    cap, greedy = checked("max_steps", max_steps, int, at_least=1), checked("greedy", greedy, bool)
    if dataset is not None:
        minari_use.check_new(
            name := checked("dataset", dataset, str).removeprefix(minari_use.PREFIX)
        )
    policy, adapted = evaluation.placed(policy, env, env_options)
    acting = evaluation.Acting(policy, origin_of(as_key(key)), adapted.spec, greedy)
    steps: dict[int, list[Any]] = defaultdict(list)
    episodes = {}
    for rows in evaluation.rows_of(acting, adapted, count, cap):
        now = jax.device_get(rows.now)
        if (now.raw_reward == UNENDED).any():
            raise DivergedError(0, DivergedError.UNENDED)
        fields = (now.observation, rows.action, now.raw_reward, now.terminated, now.truncated)
        for i in np.flatnonzero(rows.is_new):
            own = steps[number := rows.episode[i]]
            if not (now.first[i] and own):  # which is a blow-up
                own.append(jax.tree.map(lambda x, i=i: np.array(x[i]), fields))
            if now.last[i] or rows.is_cut[i]:
                episodes[number] = _joined(steps.pop(number), adapted.spec)
    found = [x for _, x in sorted(episodes.items()) if x]
    if dataset is not None:
        minari_use.save(name, [named(x) for x in found], adapted.spec)
    return found


def _joined(steps: list[Any], spec: Any) -> dict[str, Any]:
    """The first has only an observation."""
    if not steps[1:]:
        return {}
    seen = jax.tree.map(
        lambda s, *x: np.stack(x).astype(s.dtype), spec.observation, *(x[0] for x in steps)
    )
    *others, ends, cuts = jax.tree.map(lambda *x: np.stack(x), *(x[1:] for x in steps[1:]))
    cuts[-1] = not ends[-1]
    return dict(zip(FIELDS, (seen, *others, ends, cuts), strict=True))
