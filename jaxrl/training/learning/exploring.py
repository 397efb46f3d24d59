"""The actors of the algorithms that learn Q-values, which explore by means other than a policy."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxrl.core.config.off_policy import CriticConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context, TimeStep
from jaxrl.core.spaces import Discrete
from jaxrl.networks.building import build_network
from jaxrl.networks.heads import frame_of
from jaxrl.networks.policy import Params
from jaxrl.networks.values import BoundedHead, JudgedPolicy, QHead
from jaxrl.ops import EpsilonGreedy
from jaxrl.ops.kernels.threefry import sibling_key
from jaxrl.training.learning.actors import NetworkActor, actor
from jaxrl.training.learning.critics import critic_network


def q_actor(config: Any, context: Context, **head: Any) -> NetworkActor:
    """An actor with a `networks.QHead(num_actions, **head)`, for an `EpsilonConfig` with a torso.

    Each environment tosses its own coin, and a random action is never a masked one.
    """
    if not isinstance(space := context.spec.action, Discrete):
        raise ConfigError(
            f"env's actions are a {type(space).__name__}, but {config.algorithm} needs one "
            "Discrete choice; use sac or td3 for continuous actions, or ppo for any"
        )

    def explore(greedy: EpsilonGreedy, step: Array) -> EpsilonGreedy:
        fallen = jnp.minimum(step / (config.exploration_share * config.total_steps), 1)
        epsilon = config.first_epsilon + fallen * (config.final_epsilon - config.first_epsilon)
        if context.starts_trained:
            is_warming = step < getattr(config, "warm_up_steps", 0)
            epsilon = jnp.where(is_warming, config.final_epsilon, epsilon)
        return greedy._replace(epsilon=epsilon)

    return actor(config, context, QHead(space.size, **head), explore)


class BoundedActor(NetworkActor):
    """An actor for continuous actions, whose network gives an `ops.SquashedGaussian`.

    An untrained one acts uniformly at random for `warm_up_steps`. Without a `log_std_range` its
    policy is deterministic, and training adds Gaussian `noise`, in half-ranges. Each episode then
    draws its own deviation, from `noise * (1 - spread)` to `noise`. `critic` replaces the network
    of `Critics`: it maps observations and actions `[N, A]` to `[N, num_atoms]`.
    """

    def __init__(
        self,
        config: CriticConfig,
        context: Context,
        *,
        log_std_range: tuple[float, float] | None = None,
        noise: float = 0.0,
        spread: float = 0.0,
        critic: nn.Module | None = None,
    ) -> None:
        fix = "use ppo for any action, or dqn or pqn for one discrete choice"
        self._centre, self._half_range = frame_of(context.spec.action, config.algorithm, fix)
        centre, half_range = tuple(self._centre.tolist()), tuple(self._half_range.tolist())
        head = BoundedHead(centre, half_range, log_std_range)
        network = build_network(config, context.spec, context.network, shared=True, head=head)
        super().__init__(config, context, network, None)
        self._noise, self._spread = noise, spread
        self._random_steps = 0.0 if context.starts_trained else float(config.warm_up_steps)
        self.critic = critic_network(
            config, context._replace(critic=critic or context.critic), network
        )
        self._atoms = config.atoms

    def policy(self, params: Params) -> JudgedPolicy:
        return JudgedPolicy(params, self.network, self._spec, self.critic, self._atoms)

    def to_unit(self, action: Array) -> Array:
        """An action that was taken, with its bounds at ±1."""
        return (action - self._centre) / np.where(self._half_range > 0, self._half_range, 1)

    def init_carry(self) -> Any:
        """The episode's deviation, and then any memory."""
        return (jnp.float32(0), super().init_carry()) if self.recurrent else jnp.float32(0)

    def act(
        self, params: Params, carry: Any, timestep: TimeStep, key: PRNGKeyArray, step: Array
    ) -> tuple[Array, Any, Any]:
        spread, kept = carry if self.recurrent else (carry, super().init_carry())
        memory, (policy, _), _ = self._look(params, kept, timestep)
        normal = jax.random.normal(key, self._centre.shape, jnp.float32)
        uniform = jax.random.uniform(sibling_key(key), (len(normal) + 1,), jnp.float32)
        spread = jnp.where(timestep.first, self._noise * (1 - self._spread * uniform[-1]), spread)
        unit = jnp.clip(policy.squash(normal)[0] + spread * normal, -1, 1)
        unit = jnp.where(step < self._random_steps, 2 * uniform[:-1] - 1, unit)
        carry = (spread, kept._replace(memory=memory)) if self.recurrent else spread
        return self._centre + self._half_range * unit, carry, ()
