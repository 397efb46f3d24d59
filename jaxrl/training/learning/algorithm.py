"""What an algorithm is, and checking one as it is traced."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import sequential_vmap
from jaxtyping import PRNGKeyArray

from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError, blaming
from jaxrl.core.records import Context, Total
from jaxrl.core.trees import first_difference
from jaxrl.feeds.buffer import Transitions
from jaxrl.feeds.feed import Feed
from jaxrl.networks import modes
from jaxrl.networks.policy import Params
from jaxrl.ops.statistics import RunningStatistics, masked_mean
from jaxrl.training.learning.actors import Actor, NetworkActor
from jaxrl.training.learning.descent import Descent
from jaxrl.training.learning.parts import with_frozen

_TAKEN = ("step", "episodes", "episode_return", "episode_length", "blow_ups")


class Algorithm(NamedTuple):
    """What `build(config, context)` returns. Its functions are pure, and run on each device.

    `init(key)` gives a NamedTuple whose `params` are all that acting needs. `learn(state, batch,
    key)` gives the next state and a dict of metrics, with one named "loss". A metric is a number
    that is the same on every device, an array `[T, B]` to average, or a `Total`. The one named
    "value" is logged in the task's units, as `policy.value` gives it.
    """

    feed: Feed
    actor: Actor
    init: Callable[[PRNGKeyArray], Any]
    learn: Callable[[Any, Any, PRNGKeyArray], tuple[Any, dict[str, Any]]]
    # The settings that make the state large, for an error about memory to name.
    sized_by: str = "hidden_sizes, recurrent_size or attention_width"
    # The paths in the state that `init_from` takes over beside `params`. None means every float
    # array that is not an optimiser's.
    inherited: tuple[str, ...] | None = None


class State(NamedTuple):
    """The state of one network and its optimiser. Your own may add fields to these."""

    params: Params
    optimizer_state: optax.OptState
    return_statistics: RunningStatistics | None = None

    @classmethod
    def init(cls, actor: NetworkActor, descent: Descent, key: PRNGKeyArray) -> "State":
        """The state that a run starts from."""
        params, return_statistics = actor.init(key)
        return cls(params, descent.init(params.weights), return_statistics)


def build_algorithm(config: RunConfig, context: Context) -> Algorithm:
    """The algorithm of `config`, whose functions refuse a wrong result while they are traced."""

    def blame(part: str) -> Any:
        name = f"the {part} of algorithm {config.algorithm!r}"
        return contextlib.nullcontext() if config._is_built_in else blaming(name)

    with blame("build"):
        built, spec = config._build(context), context.spec
        _check_parts(built, config)

    @functools.partial(jax.jit, inline=True)  # traced once, whatever the runner asks of it
    def act(params: Any, carry: Any, *others: Any) -> Any:
        with blame("act"):
            action, next_carry, extras = built.actor.act(params, carry, *others)
            _check_like("carry", next_carry, carry)
            sent = jax.eval_shape(spec.env_action, action)
            chex.assert_trees_all_equal_shapes(sent, spec.action_parts, custom_message="The action")
        return action, next_carry, extras

    def init(key: PRNGKeyArray) -> Any:
        with blame("init"):
            # A Python number has no fixed type, so the second update would be compiled anew.
            state = _one_at_a_time(built.init, key)
            state = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
            if "params" not in getattr(state, "_fields", ()):
                raise ConfigError("it must return a NamedTuple with `params`, such as extend.State")
        return state

    def learn(state: Any, batch: Any, key: PRNGKeyArray) -> Any:
        with blame("learn"), modes.learning(key=key):
            result = built.learn(state, batch, key)
            if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
                raise ConfigError("it must return the state and a dict of metrics")
            _check_like("state", result[0], state)
            state = result[0]._replace(params=held(result[0].params, state.params))
            metrics = _reduced(result[1], batch, context.axis_name)
            if isinstance(metrics.get("value"), jax.Array) and isinstance(state.params, Params):
                metrics["value"] = state.params.in_task_units(metrics["value"])
            return state, metrics

    def held(new: Any, old: Any) -> Any:
        frozen = getattr(config, "freeze", ())
        return with_frozen(frozen, "params", new, old) if frozen else new

    actor = copy.copy(built.actor)
    actor.act, actor.observe = act, lambda old, rows: held(built.actor.observe(old, rows), old)
    return built._replace(actor=actor, init=init, learn=learn)


def _one_at_a_time(init: Callable[..., Any], key: PRNGKeyArray) -> Any:
    """A batched QR, as in an orthogonal initialiser under vmap, deadlocks jax 0.10 on a CPU."""
    traced, like = jax.make_jaxpr(init, return_shape=True)(key)
    run = sequential_vmap(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
    return jax.tree.unflatten(jax.tree.structure(like), run(traced.consts, key))


def _check_parts(built: Any, config: RunConfig) -> None:
    if not isinstance(built, Algorithm):
        raise ConfigError(f"it returned a {type(built).__name__}; return an extend.Algorithm")
    kinds: dict[str, Any] = {"feed": Feed, "actor": Actor, "init": Callable, "learn": Callable}
    for name, kind in kinds.items():
        if not isinstance(part := getattr(built, name), kind):
            raise ConfigError(f"its {name} is {part!r:.80}, but must be a kind of {kind.__name__}")
    if built.feed.length != config.rollout_length:
        raise ConfigError(f"its feed is {built.feed}; give that config.rollout_length")
    built.feed.clock(config)


def _check_like(name: str, new: Any, old: Any) -> None:
    old_like, new_like = jax.eval_shape(lambda: (old, new))
    if difference := first_difference(old_like, new_like, lambda x: f"{x.dtype}{list(x.shape)}"):
        path, before, after = difference
        raise ConfigError(
            f"{name}{path} was {before} and becomes {after}; keep every array's shape and type"
        )
    chex.assert_trees_all_equal_structs(new, old)


def _reduced(metrics: dict[str, Any], batch: Any, axis_name: str | None) -> dict[str, Any]:
    if "loss" not in metrics or isinstance(metrics["loss"], Total) or metrics.keys() & _TAKEN:
        raise ConfigError(
            f"its metrics are {list(metrics)}, but need a mean named 'loss', and none named "
            f"{', '.join(_TAKEN)}"
        )
    reduced: dict[str, Any] = {}
    valid, by_row = batch.valid, ["priority"] * isinstance(batch, Transitions)
    for name, x in metrics.items():
        value, per = (x.value, x.per) if isinstance(x, Total) else (x, "")
        if not isinstance(x, Total) and jnp.shape(x) == valid.shape:
            x = x if name in by_row else masked_mean(x, valid, axis_name=axis_name)
        elif jnp.shape(value) or per not in ("", "episodes", *reduced):
            raise ConfigError(
                f"metric {name!r} is {jax.tree.map(jnp.shape, x)}, but must be one number, an "
                f"array [T, B] = {valid.shape}, or a Total of one number per an earlier one"
            )
        reduced[name] = x
    return reduced
