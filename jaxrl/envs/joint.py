"""A JAX environment with several agents, and its adapter to the shape of one."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.agents import JointSpec
from jaxrl.core.errors import ConfigError, blaming
from jaxrl.core.records import TimeStep
from jaxrl.envs.batched import OwnEnv
from jaxrl.envs.moving import numbers_of, with_attributes, with_checked_attributes

TimeSteps = dict[str, TimeStep]


class MultiEnv(abc.ABC):
    """An `Env` whose spaces, actions and timesteps are dicts with an entry for every agent.

    An agent is away for as long as its timestep is `terminated` or `truncated`, and its actions
    then mean nothing. So it can die early, or join late. The episode ends when all are away.
    For `central_critic`, it may have a `global_state(state)`, which gives an array.
    """

    observation_spaces: Mapping[str, Any]
    action_spaces: Mapping[str, Any]
    time_limit = 0
    has_costly_reset = False

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeSteps]:
        """The state of a new episode, and each agent's `TimeStep(observation)`."""

    @abc.abstractmethod
    def step(
        self, state: PyTree, actions: dict[str, Any], key: PRNGKeyArray
    ) -> tuple[PyTree, TimeSteps]:
        """The next state, and each agent's timestep. An `info` is averaged over those with it."""


@dataclasses.dataclass(eq=False)
class _Joined:
    """As an `Env`, whose state also has the agents' returns, and which of them are playing."""

    env: Any
    spec: JointSpec

    def __post_init__(self) -> None:
        self.time_limit, self.has_costly_reset = self.env.time_limit, self.env.has_costly_reset
        self._keys = {str(key): key for key in self.env.observation_spaces}

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        state, each = self.env.reset(key)
        observation, signals = self._observation(state, each)
        return (state, jnp.zeros_like(signals.reward), ~signals.last), TimeStep(observation)

    def step(self, state: PyTree, action: Any, key: PRNGKeyArray) -> tuple[PyTree, TimeStep]:
        actions = {
            self._keys[name]: jax.tree.map(lambda x, i=index: x[i], stacked)
            for kind, stacked in zip(self.spec.kinds, action, strict=True)
            for index, name in enumerate(kind.agents)
        }
        (state, each), (_, returns, played) = self.env.step(state[0], actions, key), state
        observation, signals = self._observation(state, each)
        returns, is_over = returns + signals.score, signals.last.all()
        terminated = is_over & ~(played & signals.truncated).any()
        infos = [x.info or {} for x in each.values()]
        info = {
            name: jnp.stack([jnp.float32(x[name]) for x in infos if name in x]).mean()
            for name in set().union(*infos)
        }
        info |= dict(zip(self.spec.logged, returns, strict=True))
        joint = (signals.reward.mean(), False, terminated, is_over, signals.raw_reward.mean())
        return (state, returns, ~signals.last), TimeStep(observation, *joint, info=info)

    def _observation(self, state: PyTree, each: TimeSteps) -> tuple[PyTree, TimeStep]:
        def column(name: str, dtype: Any) -> Array:
            return jnp.stack([jnp.asarray(getattr(x, name), dtype).reshape(()) for x in rows])

        if not (isinstance(each, Mapping) and set(each) == set(self._keys.values())):
            raise ConfigError(f"it must give a dict with a TimeStep for each of {self.spec.agents}")
        rows = [each[self._keys[name]] for name in self.spec.agents]
        seen = tuple(
            jax.tree.map(
                lambda *x: jnp.stack(x), *(each[self._keys[a]].observation for a in kind.agents)
            )
            for kind in self.spec.kinds
        )
        reward, terminated = column("reward", jnp.float32), column("terminated", bool)
        truncated, score = column("truncated", bool) & ~terminated, column("raw_reward", "float32")
        signals = jnp.stack([reward, terminated, truncated], -1, dtype=jnp.float32)
        observation = {"seen": seen, "signals": signals}
        if self.spec.state_size:
            observation["state"] = jnp.ravel(self.env.global_state(state))
        return observation, TimeStep(None, reward, False, terminated, truncated, score)


class JointEnv(OwnEnv):
    spec: JointSpec

    def __init__(self, env: MultiEnv, options: Mapping[str, Any], state_size: int = 0) -> None:
        from jaxrl.envs.gymnasium.spaces import joint_spec_of  # which is slow to import

        env = with_checked_attributes(env, options)
        with blaming(f"env {type(env).__name__}"):
            spec = joint_spec_of(env.observation_spaces, env.action_spaces, state_size)
            self._take(_Joined(env, spec), spec)
        self.can_render = hasattr(env, "render")

    def with_state(self) -> Self:
        """Its observations have the global state, if it has one."""
        if not hasattr(env := self._one.env, "global_state"):
            return self
        with blaming("env's global_state"), jax.core.eval_context():
            like = jax.eval_shape(lambda: env.global_state(env.reset(jax.random.key(0))[0]))
            (shown := type(self)(env, {}, like.size)).build = self.build
        return shown.drawing(self._ranges)

    def render(self, state: PyTree) -> Any:
        state, drawn = state if self._ranges else (state, {})
        return self._one_with(drawn).env.render(state[0])

    @property
    def _movable(self) -> list[str]:
        return numbers_of(self._one.env)

    def _one_with(self, options: Mapping[str, Any]) -> Any:
        return _Joined(with_attributes(self._one.env, options), self.spec)
