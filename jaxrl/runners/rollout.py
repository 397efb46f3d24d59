"""Collecting one rollout: the parts that both runners share, and the compiled loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxrl.core.config import BaseConfig
from jaxrl.core.records import Algorithm, CompiledEnv, TimeStep, Trajectory
from jaxrl.networks.building import microbatch_size
from jaxrl.runners.streams import ACT, STEP, Origin, key_at
from jaxrl.runners.summary import Episodes, Tally, tally_episodes


class Actors(NamedTuple):
    """Everything that belongs to one environment, with a leading axis `B`."""

    number: Int[Array, "B"]  # among the environments of all devices
    env_state: PyTree
    timestep: TimeStep
    carry: PyTree
    tally: Tally


class Choice(NamedTuple):
    """What the actors saw and did."""

    observation: PyTree
    first: Array
    action: Array
    extras: PyTree


def init_actors(
    algorithm: Algorithm, numbers: Int[Array, "B"], env_state: PyTree, timestep: TimeStep
) -> Actors:
    carry, tally = jax.vmap(lambda _: (algorithm.init_carry(), Tally.zero()))(numbers)
    return Actors(number=numbers, env_state=env_state, timestep=timestep, carry=carry, tally=tally)


def choose(
    config: BaseConfig,
    algorithm: Algorithm,
    params: PyTree,
    actors: Actors,
    origin: Origin,
    position: Array,
) -> tuple[Choice, PyTree]:
    """Every actor's choice at its timestep, and its next carry."""

    def act(arguments: PyTree) -> PyTree:
        return algorithm.act(params, *arguments)

    now, count = actors.timestep, len(actors.number)
    arguments = (actors.carry, now, key_at(origin, ACT, actors.number, position))
    if 0 < (size := microbatch_size(config)) < count:
        action, carry, extras = lax.map(act, arguments, batch_size=size)
    else:
        action, carry, extras = jax.vmap(act)(arguments)
    return Choice(now.observation, now.first, action, extras), carry


def interrupted(algorithm: Algorithm, carry: PyTree, after: TimeStep) -> TimeStep:
    """`after`, with the episodes terminated that the actors want to end there."""
    if algorithm.interrupts is None:
        return after
    ends = jax.vmap(algorithm.interrupts)(carry, after)
    return after._replace(terminated=after.terminated | ends, truncated=after.truncated & ~ends)


def assemble(
    config: BaseConfig, start_carry: PyTree, actors: Actors, choices: Choice, outcomes: TimeStep
) -> tuple[Actors, Trajectory, Episodes]:
    """From `T` choices, the timesteps that followed them, and the `actors` after the last."""
    terminated = outcomes.last if config.timeout_is_terminal else outcomes.terminated
    trajectory = Trajectory(
        **choices._asdict(),
        reward=outcomes.reward,
        terminated=terminated if outcomes.life_lost is None else terminated | outcomes.life_lost,
        valid=~outcomes.first,
        start_carry=start_carry,
        next_carry=actors.carry,
        next_timestep=actors.timestep,
    )
    scores = outcomes.reward if outcomes.score is None else outcomes.score
    tally, episodes = tally_episodes(actors.tally, scores, trajectory.valid, outcomes.last)
    return actors._replace(tally=tally), trajectory, episodes


def position_at(config: BaseConfig, update: Array, row: Array) -> Array:
    return update.astype(jnp.uint32) * config.rollout_length + row.astype(jnp.uint32)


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
        choice, carry = choose(config, algorithm, params, actors, origin, position)
        env_action = jax.vmap(env.spec.env_action)(choice.action)
        env_keys = key_at(origin, STEP, actors.number, position)
        env_state, after = env.step(actors.env_state, actors.timestep.last, env_action, env_keys)
        after = interrupted(algorithm, carry, after)
        actors = actors._replace(env_state=env_state, timestep=after, carry=carry)
        return actors, (choice, after._replace(observation=None))

    positions = position_at(config, update, jnp.arange(config.rollout_length))
    after, (choices, outcomes) = lax.scan(step, actors, positions)
    return assemble(config, actors.carry, after, choices, outcomes)
