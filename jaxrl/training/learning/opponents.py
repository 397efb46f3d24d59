"""Self-play against earlier weights, so that a policy does not forget how to beat them.

All environments face the same opponent for a rollout. So acting takes two passes through the
network, and not one for each set of weights in the pool.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from jaxrl.core.agents import JointSpec
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.networks.joint import JointParams


class Pool(NamedTuple):
    kept: PyTree  # parameters, stacked
    updates: Int[Array, ""]


class Opponents:
    def __init__(self, config: RunConfig, spec: JointSpec) -> None:
        if len(spec.kinds) > 1 or not config.share_policy:
            raise ConfigError(
                f"opponent_pool needs one policy that plays both sides, but env has {spec} and "
                f"share_policy is {str(config.share_policy).lower()}; leave it out"
            )
        self._second, self._share = spec.second_side("opponent_pool"), config.opponent_share
        self._size = config.opponent_pool
        self._every = -(-config.num_updates // self._size)

    def seats(self, key: PRNGKeyArray) -> Bool[Array, "agents"]:
        """Which agents the opponent plays in a new episode."""
        draw = jax.random.uniform(key, dtype=jnp.float32)
        return (draw < self._share) & (self._second == (draw < self._share / 2))

    def init(self, params: JointParams) -> tuple[JointParams, Pool]:
        (own,) = params.policies.values()
        kept = jax.tree.map(lambda x: jnp.broadcast_to(x, (self._size, *x.shape)), own)
        return params._replace(opponent=own), Pool(kept, jnp.int32(0))

    def step(self, params: JointParams, pool: Any) -> tuple[JointParams, Pool]:
        """Keep the policy if that is due, and draw the same opponent on every device."""
        (own,), newest = params.policies.values(), pool.updates // self._every
        is_due, place = pool.updates % self._every == 0, newest % self._size
        kept = jax.tree.map(
            lambda all_, x: all_.at[place].set(jnp.where(is_due, x, all_[place])), pool.kept, own
        )
        key = jax.random.fold_in(jax.random.key(0), pool.updates)
        drawn = jax.random.randint(key, (), 0, jnp.minimum(newest + 1, self._size))
        opponent = jax.tree.map(lambda x: x[drawn], kept)
        return params._replace(opponent=opponent), Pool(kept, pool.updates + 1)
