"""Collecting one rollout from a batch of compiled environments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxrl.core.config import BaseConfig
from jaxrl.core.records import Algorithm, CompiledEnv, TimeStep, Trajectory
from jaxrl.runners.streams import ACT, START, STEP, Origin, key_at
from jaxrl.runners.summary import Episodes, Tally, tally_episodes


class Actors(NamedTuple):
    """Everything that belongs to one environment, with a leading axis `B`."""

    number: Int[Array, "B"]  # among the environments of all devices
    env_state: PyTree
    timestep: TimeStep
    carry: PyTree
    tally: Tally


def init_actors(
    algorithm: Algorithm, env: CompiledEnv, origin: Origin, numbers: Int[Array, "B"]
) -> Actors:
    env_state, timestep = env.reset(key_at(origin, START, numbers, 0))
    carry, tally = jax.vmap(lambda _: (algorithm.init_carry(), Tally.zero()))(numbers)
    return Actors(number=numbers, env_state=env_state, timestep=timestep, carry=carry, tally=tally)


def rollout(
    config: BaseConfig,
    algorithm: Algorithm,
    env: CompiledEnv,
    params: PyTree,
    actors: Actors,
    origin: Origin,
    update: Int[Array, ""],
) -> tuple[Actors, Trajectory, Episodes]:
    """Collect the rollout of update number `update`, counting from 0."""

    def step(actors: Actors, position: Array) -> tuple[Actors, PyTree]:
        action_keys, env_keys = (key_at(origin, k, actors.number, position) for k in (ACT, STEP))
        now = actors.timestep
        action, carry, extras = jax.vmap(algorithm.act, (None, 0, 0, 0))(
            params, actors.carry, now, action_keys
        )
        env_action = jax.vmap(env.spec.env_action)(action)
        env_state, after = env.step(actors.env_state, now.last, env_action, env_keys)
        row = (now.observation, now.first, action, extras, after._replace(observation=None))
        return actors._replace(env_state=env_state, timestep=after, carry=carry), row

    length, start_carry = config.rollout_length, actors.carry
    positions = update.astype(jnp.uint32) * length + jnp.arange(length, dtype=jnp.uint32)
    actors, (observation, first, action, extras, outcome) = lax.scan(step, actors, positions)
    trajectory = Trajectory(
        observation=observation,
        first=first,
        action=action,
        extras=extras,
        reward=outcome.reward,
        terminated=outcome.last if config.timeout_is_terminal else outcome.terminated,
        valid=~outcome.first,
        start_carry=start_carry,
        next_carry=actors.carry,
        next_timestep=actors.timestep,
    )
    tally, episodes = tally_episodes(actors.tally, outcome.reward, trajectory.valid, outcome.last)
    return actors._replace(tally=tally), trajectory, episodes
