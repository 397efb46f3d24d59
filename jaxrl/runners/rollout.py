"""Collecting one rollout from a batch of compiled environments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxrl.core.records import Algorithm, TimeStep, Trajectory
from jaxrl.envs.gymnax_adapter import GymnaxEnv
from jaxrl.runners.summary import Episodes, Tally, tally_episodes


class Actors(NamedTuple):
    """Everything that belongs to one environment, with a leading axis `B`."""

    key: PRNGKeyArray
    env_state: PyTree
    timestep: TimeStep
    carry: PyTree
    tally: Tally


def init_actors(
    algorithm: Algorithm, env: GymnaxEnv, key: PRNGKeyArray, indices: Int[Array, "B"]
) -> Actors:
    """An environment's randomness depends on `key` and its index in the whole run, no more."""
    keys = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index)))(indices)
    env_state, timestep = env.reset(keys[:, 0])
    carry, tally = jax.vmap(lambda _: (algorithm.init_carry(), Tally.zero()))(indices)
    return Actors(key=keys[:, 1], env_state=env_state, timestep=timestep, carry=carry, tally=tally)


def rollout(
    algorithm: Algorithm, env: GymnaxEnv, params: PyTree, actors: Actors, length: int, *, timeout_is_terminal: bool = False
) -> tuple[Actors, Trajectory, Episodes]:
    """Step every environment `length` times."""

    def step(now: tuple[PyTree, TimeStep, PyTree], keys: PyTree) -> tuple[PyTree, PyTree]:
        env_state, timestep, carry = now
        action_key, env_key = keys
        action, carry, extras = jax.vmap(algorithm.act, (None, 0, 0, 0))(
            params, carry, timestep, action_key
        )
        env_action = jax.vmap(env.spec.env_action)(action)
        env_state, after = env.step(env_state, timestep.last, env_action, env_key)
        return (env_state, after, carry), (timestep, action, extras)

    keys = jax.vmap(lambda key: jax.random.split(key, 2 * length + 1), out_axes=1)(actors.key)
    (env_state, timestep, carry), (timesteps, action, extras) = lax.scan(
        step, (actors.env_state, actors.timestep, actors.carry), (keys[1::2], keys[2::2])
    )
    # A row's reward and flags arrive with the observation after it.
    outcome = jax.tree.map(
        lambda rows, last: jnp.concatenate([rows[1:], last[None]]),
        timesteps._replace(observation=None),
        timestep._replace(observation=None),
    )
    trajectory = Trajectory(
        observation=timesteps.observation,
        first=timesteps.first,
        action=action,
        extras=extras,
        reward=outcome.reward,
        terminated=outcome.last if timeout_is_terminal else outcome.terminated,
        valid=~outcome.first,
        start_carry=actors.carry,
        next_carry=carry,
        next_timestep=timestep,
    )
    tally, episodes = tally_episodes(actors.tally, outcome.reward, trajectory.valid, outcome.last)
    actors = Actors(key=keys[0], env_state=env_state, timestep=timestep, carry=carry, tally=tally)
    return actors, trajectory, episodes
