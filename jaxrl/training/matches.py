"""Two policies against each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl.core.config.run import MAX_INT32
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError
from jaxrl.envs.hosted import refuse_tracing
from jaxrl.networks.building import check_params
from jaxrl.networks.joint import Duel, JointPolicy
from jaxrl.networks.policy import Policy
from jaxrl.training import evaluation
from jaxrl.training.runners.streams import as_key


class Match(NamedTuple):
    """The counts `[seat]` of a policy's results. A side wins if its agents' mean return is more."""

    wins: np.ndarray
    draws: np.ndarray
    losses: np.ndarray

    def interval(self, result: str) -> tuple[float, float]:
        """Wilson's 95% interval for the share of "wins", "draws" or "losses" in both seats."""
        from scipy.stats import binomtest  # which is slow to import

        test = binomtest(int(getattr(self, result).sum()), int(np.sum(self)))
        return tuple(map(float, test.proportion_ci(method="wilson")))  # type: ignore[return-value]

    def __str__(self) -> str:
        lines = []
        for name, counts in self._asdict().items():
            low, high = self.interval(name)
            lines.append(
                f"{name} {counts.sum()} of {np.sum(self)} (95% interval {low:.1%} to {high:.1%}): "
                f"{counts[0]} in the first seat, {counts[1]} in the second"
            )
        return "\n".join(lines)


def compete(
    policy: Policy,
    rival: Policy,
    env: Any,
    key: PRNGKeyArray,
    *,
    num_episodes: int = 100,
    greedy: bool = False,
    env_options: Mapping[str, Any] | None = None,
    max_steps: int = evaluation.MAX_STEPS,
) -> Match:
    """Play `num_episodes` from each seat, with the same starts. The rest is as in `evaluate`.

    The sides are an environment's two kinds of agent, or else the halves of its agents.
    """
    for name, x in (("policy", policy), ("rival", rival)):
        check_params(x)
        if not isinstance(x, JointPolicy):
            raise ConfigError(f"{name} plays one agent, and a match needs two sides; use evaluate")
    refuse_tracing("compete", policy, rival, key)
    count = checked("num_episodes", num_episodes, int, at_least=1, at_most=evaluation.MOST_EPISODES)
    cap = checked("max_steps", max_steps, int, at_least=1, at_most=MAX_INT32)
    policy, adapted = evaluation.placed(policy, env, env_options)
    if not rival.spec.has_shapes_of(spec := adapted.spec):
        raise ConfigError(f"env has {spec}, but the rival trained on {rival.spec}; choose another")
    is_second, leads = spec.second_side("a match"), []
    for sign, pair in ((1, (policy, rival)), (-1, (rival, policy))):
        duel = Duel(pair, policy.network, spec, moved=policy.moved)
        options = (spec.logged, checked("greedy", greedy, bool), cap)
        returns = np.array(
            [*evaluation.play(duel, adapted, as_key(key), count, *options).info.values()]
        )
        leads.append(sign * (returns[~is_second].mean(0) - returns[is_second].mean(0)))
    return Match(*((np.sign(leads) == x).sum(1) for x in (1, 0, -1)))
