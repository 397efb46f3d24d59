"""Playing a stretch of steps: the parts that both runners share, and the compiled player."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxrl.core.config.tracing import Floats
from jaxrl.core.records import CompiledEnv, TimeStep, Trajectory
from jaxrl.core.spaces import Spec, flattened
from jaxrl.envs.hosted import HostEnv
from jaxrl.envs.moving import moved
from jaxrl.feeds.feed import ActorStates, Tally
from jaxrl.ops.kernels import loops
from jaxrl.ops.kernels.forms import by_platform
from jaxrl.ops.kernels.sparse import in_order
from jaxrl.training.learning.actors import Actor
from jaxrl.training.runners.streams import ACT, START, STEP, Origin, key_at

ROLLOUT_SCOPE = "rollout_steps"  # by which `jaxrl check` finds the loop

_STEPS_TOGETHER = 4
_MOST_DRAWS_AT_ONCE = 2**15

Played = tuple[ActorStates, Trajectory, TimeStep]


class Inputs(NamedTuple):
    """What stays the same through a rollout."""

    params: PyTree
    origin: Origin
    step: Any  # at its start
    floats: Floats = {}  # noqa: RUF012  # the settings that programs take as arguments
    options: Floats = {}  # noqa: RUF012  # of the environment, which have moved


class Rules(NamedTuple):
    length: int  # of a stretch
    timeout_is_terminal: bool
    resets_per_rollout: int = 0


class Choice(NamedTuple):
    """What the actors saw and did, as a `Trajectory` begins."""

    observation: PyTree
    first: Any
    action: Any
    extras: PyTree


@dataclasses.dataclass(eq=False)
class StandIn:
    """As much of a `CompiledEnv` as it takes to give the shapes of a host env or a dataset."""

    spec: Spec
    logged: tuple[str, ...] = ()
    scored: Any = None  # the environment that an offline run is evaluated on, if it has one
    dataset: Any = None
    draws_ahead = may_wait = False

    def reset(self, keys: Array) -> tuple[None, TimeStep]:
        zero, no = jnp.zeros(len(keys), jnp.float32), jnp.zeros(len(keys), bool)
        info = jnp.zeros((len(keys), len(self.logged)), jnp.float32) if self.logged else None
        observation = self.spec.blank_observation(len(keys))
        return None, TimeStep(observation, zero, no, no, no, zero, no, info)

    draw = reset

    def moved(self, options: Floats) -> Self:
        return self

    def step(self, state: None, last: Array, *_: Any) -> tuple[None, TimeStep]:
        return self.reset(last)


def compiled_form(env: Any) -> Any:
    return StandIn(env.spec, env.logged) if isinstance(env, HostEnv) else env


def init_actors(
    actor: Actor, numbers: Int[Array, "B"], env_state: PyTree, timestep: Any
) -> ActorStates:
    zero = Tally(jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32))
    carry, tally = jax.vmap(lambda _: (actor.init_carry(), zero))(numbers)
    return ActorStates(
        number=numbers, env_state=env_state, timestep=timestep, carry=carry, tally=tally
    )


def choose(
    actor: Actor, inputs: Inputs, numbers: Array, carry: PyTree, now: TimeStep, position: Array
) -> tuple[Choice, PyTree]:
    """Every actor's choice at its timestep, and its next carry."""

    def act(arguments: PyTree) -> PyTree:
        return actor.act(inputs.params, *arguments, inputs.step)  # type: ignore[call-arg]

    arguments = (carry, now, key_at(inputs.origin, ACT, numbers, position))
    if actor.microbatch_size < len(numbers):
        action, carry, extras = lax.map(act, arguments, batch_size=actor.microbatch_size)
    else:
        action, carry, extras = jax.vmap(act)(arguments)
    return Choice(flattened(now.observation, 1), now.first, action, extras), carry


def interrupted(actor: Actor, carry: PyTree, after: TimeStep) -> TimeStep:
    """`after`, with the episodes terminated that the actors want to end there."""
    if actor.interrupts is None:
        return after
    ends = jax.vmap(actor.interrupts)(carry, after)
    return after._replace(terminated=after.terminated | ends, truncated=after.truncated & ~ends)


def signals_of(outcomes: TimeStep, timeout_is_terminal: bool) -> tuple[Array, Array, Array]:
    """A trajectory's `reward`, `terminated` and `valid`, from the timesteps after its rows."""
    terminated = outcomes.last if timeout_is_terminal else outcomes.terminated
    if outcomes.life_lost is not None:
        terminated |= outcomes.life_lost
    return outcomes.reward, terminated, ~outcomes.first


def position_at(index: Array, length: int, row: Array) -> Array:
    return index.astype(jnp.uint32) * length + row.astype(jnp.uint32)


@dataclasses.dataclass(frozen=True)
class CompiledPlayer:
    """The `Player` of a `CompiledEnv`, within a program."""

    env: CompiledEnv
    stretch: Callable[..., Played]
    actor: Actor
    inputs: Inputs
    starts: PyTree = None

    def play(self, actors: ActorStates, index: Array) -> Played:
        return self.stretch(self.inputs, self.starts, actors, index)

    def restart(self, actors: ActorStates, update: Array) -> tuple[Self, ActorStates]:
        keys = key_at(self.inputs.origin, START, actors.number, update)
        env = moved(self.env, self.inputs.options)
        # Rows after an episode's end are ignored, so they need no new start.
        player = dataclasses.replace(self, starts=env.draw(keys))
        return player, init_actors(self.actor, actors.number, *env.reset(keys))

    def apply(self, function: Callable[..., Any], *arguments: PyTree) -> Any:
        return function(*arguments)

    repeat = staticmethod(lax.while_loop)


def player_of(
    actor_with: Callable[[Floats], Actor], env: CompiledEnv, rules: Rules
) -> Callable[[Actor, Inputs], CompiledPlayer]:
    """Its stretch is traced once, however many programs play it."""
    stretch = jax.jit(partial(_play, actor_with, env, rules), inline=True)
    return partial(CompiledPlayer, env, stretch)


def _play(
    actor_with: Callable[[Floats], Actor],
    env: CompiledEnv,
    rules: Rules,
    inputs: Inputs,
    starts: PyTree,
    actors: ActorStates,
    index: Array,
) -> Played:
    actor, env = actor_with(inputs.floats), moved(env, inputs.options)
    positions = position_at(index, rules.length, jnp.arange(rules.length))
    act = jax.jit(partial(choose, actor), inline=True)  # traced once, for every form

    def step(
        actors: ActorStates, position: Array, drawn: PyTree = starts
    ) -> tuple[ActorStates, PyTree]:
        choice, carry = act(inputs, actors.number, actors.carry, actors.timestep, position)
        env_action = jax.vmap(env.spec.env_action)(choice.action)

        def step_env(now: tuple[PyTree, TimeStep]) -> tuple[PyTree, TimeStep]:
            keys = key_at(inputs.origin, STEP, actors.number, position)
            return env.step(now[0], now[1].last, env_action, keys, drawn)

        env_state, after = in_order(step_env, (actors.env_state, actors.timestep), position)
        after = interrupted(actor, carry, after)
        actors = actors._replace(env_state=env_state, timestep=after, carry=carry)
        return actors, (choice, after._replace(observation=None))

    def draw(kind: int, positions: Array) -> PyTree:
        return lax.map(
            lambda position: env.draw(key_at(inputs.origin, kind, actors.number, position)),
            positions,
            batch_size=max(1, _MOST_DRAWS_AT_ONCE // len(actors.number)),
        )

    def drawing_ahead() -> tuple[ActorStates, PyTree]:
        # With the keys of the steps, those are the starts that steps would draw.
        return _steps(lambda x, row: step(x, *row), actors, (positions, draw(STEP, positions)))

    plain = partial(_steps, step, actors, positions)
    if count := rules.resets_per_rollout:
        # Position 0 of that stream is the start of the run.
        drawn = draw(START, 1 + position_at(index, count, jnp.arange(count)))
        after, (choices, outcomes) = _play_from(drawn, step, actors, positions)
    elif env.draws_ahead and starts is None:
        after, (choices, outcomes) = by_platform(plain, accelerator=drawing_ahead)
    else:
        after, (choices, outcomes) = plain()
    signals = signals_of(outcomes, rules.timeout_is_terminal)
    trajectory = Trajectory._make(
        (*choices, *signals, actors.carry, after.carry, after.timestep, None)
    )
    return after, trajectory, outcomes._replace(score=outcomes.raw_reward)


def _play_from(
    starts: PyTree, step: Any, actors: ActorStates, positions: Array
) -> tuple[ActorStates, PyTree]:
    """Each environment takes its `starts`, `[count, B, ...]`, in turn, and then again."""
    columns = jnp.arange(len(actors.number))

    def step_and_count(loop: tuple[ActorStates, Array], position: Array) -> tuple[Any, PyTree]:
        actors, used = loop
        drawn = jax.tree.map(lambda x: x[0] if len(x) == 1 else x[used % len(x), columns], starts)
        after, row = step(actors, position, drawn)
        return (after, used + actors.timestep.last), row

    (after, _), rows = _steps(step_and_count, (actors, jnp.zeros_like(columns)), positions)
    return after, rows


def _steps(step: loops.Step, start: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
    with jax.named_scope(ROLLOUT_SCOPE):
        return loops.scan(step, start, rows, together=_STEPS_TOGETHER)
