"""Scoring a policy on whole episodes."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import CompiledEnv
from jaxrl.core.settings import Setting
from jaxrl.envs import make_env
from jaxrl.networks.building import check_params
from jaxrl.networks.policy import Policy
from jaxrl.runners.streams import ACT, START, STEP, as_key, key_at, origin_of


class Scores(NamedTuple):
    """The raw return and the length of each episode."""

    returns: Float[Array, "episodes"]
    lengths: Int[Array, "episodes"]


def evaluate(
    policy: Policy,
    env: Any,
    key: PRNGKeyArray,
    *,
    num_episodes: int = 100,
    greedy: bool = False,
    env_options: Mapping[str, Any] | None = None,
) -> Scores:
    """Play `num_episodes` whole episodes. It works under `jit` and `vmap`.

    Each episode has an environment to itself, so short ones are not favoured. `env` and
    `env_options` are as in training. `greedy` takes the likeliest action instead of a sample.
    """
    if not isinstance(policy, Policy):
        raise ConfigError(f"policy is a {type(policy).__name__}; pass result.policy")
    num_episodes = Setting("", name="num_episodes", kind=int, at_least=1).check(num_episodes)
    greedy = Setting("", name="greedy", kind=bool).check(greedy)
    options = Setting("", name="env_options", kind=Mapping).check(env_options or {})
    adapted = make_env(env, options)
    if not policy.spec.has_shapes_of(adapted.spec):
        raise ConfigError(
            f"env has {adapted.spec}, but the policy trained on {policy.spec}; pass the env and "
            "env_options of its training"
        )
    check_params(policy)
    return _play(policy, as_key(key), adapted, num_episodes, greedy)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _play(policy: Policy, key: PRNGKeyArray, env: CompiledEnv, count: int, greedy: bool) -> Scores:
    origin, numbers = origin_of(key), jnp.arange(count)
    act = jax.vmap(functools.partial(policy.act, greedy=greedy))

    def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        playing, position, env_state, timestep, carry, scores = loop
        action, carry = act(timestep.observation, carry, key_at(origin, ACT, numbers, position))
        env_keys = key_at(origin, STEP, numbers, position)
        env_state, timestep = env.step(env_state, timestep.last, action, env_keys)
        scores = Scores(
            returns=scores.returns + jnp.where(playing, timestep.reward, 0),
            lengths=scores.lengths + playing,
        )
        return playing & ~timestep.last, position + 1, env_state, timestep, carry, scores

    env_state, timestep = env.reset(key_at(origin, START, numbers, 0))
    carry = jax.vmap(lambda _: policy.initial_carry())(numbers)
    scores = Scores(returns=jnp.zeros(count, jnp.float32), lengths=jnp.zeros(count, jnp.int32))
    start = (jnp.ones(count, bool), 0, env_state, timestep, carry, scores)
    return lax.while_loop(lambda loop: loop[0].any(), step, start)[-1]
