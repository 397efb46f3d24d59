"""Scoring a policy on whole episodes."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl.core.agents import RETURN_OF
from jaxrl.core.config.run import MAX_INT32
from jaxrl.core.config.settings import checked
from jaxrl.core.criteria import evaluation_names
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.records import UNENDED, CompiledEnv, Metrics, TimeStep
from jaxrl.core.spaces import Spec
from jaxrl.envs.blow_ups import is_finite
from jaxrl.envs.hosted import HostEnv, refuse_tracing
from jaxrl.envs.making import make_env, with_info
from jaxrl.envs.moving import check_movable, moved
from jaxrl.networks.building import check_params
from jaxrl.networks.policy import Policy
from jaxrl.ops import masked
from jaxrl.ops.kernels.sparse import select
from jaxrl.training.runners.streams import (
    ACT,
    START,
    STEP,
    Origin,
    as_key,
    key_at,
    origin_of,
    seeds_at,
)

MAX_STEPS = 100_000  # of an episode, unless asked otherwise
MOST_EPISODES = 1_000_000

_MOST_HOST_ENVS = 32


class Scores(NamedTuple):
    """The raw return and the length of each episode."""

    returns: Float[Array, "episodes"]
    lengths: Int[Array, "episodes"]


class ScoresWithInfo(NamedTuple):
    """`Scores`, and by name the numbers in the `info` of each episode's last step."""

    returns: Float[Array, "episodes"]
    lengths: Int[Array, "episodes"]
    info: dict[str, Float[Array, "episodes"]]


class JointScores(NamedTuple):
    """`ScoresWithInfo` of several agents, whose `returns` are the means of their own."""

    returns: Float[Array, "episodes"]
    lengths: Int[Array, "episodes"]
    agent_returns: dict[str, Float[Array, "episodes"]]
    info: dict[str, Float[Array, "episodes"]]


def means_of(scores: Any) -> dict[str, Array]:
    """Under the names that a run logs them by."""
    info = getattr(scores, "info", {})
    each = (scores.returns, scores.lengths, *info.values())
    return dict(zip(evaluation_names(info), (x.mean() for x in each), strict=True))


def evaluate(
    policy: Policy,
    env: Any,
    key: PRNGKeyArray,
    *,
    num_episodes: int = 100,
    greedy: bool = False,
    env_options: Mapping[str, Any] | None = None,
    max_steps: int = MAX_STEPS,
    log_info: Sequence[str] = (),
) -> Any:
    """Play `num_episodes` whole episodes. On gymnax, it works under `jit` and `vmap`.

    Each environment plays a number of episodes fixed in advance, so short ones are not favoured.
    The `env` that the policy trained on gets the same `env_options`, unless you give others. One
    that has a schedule gets its last value.
    `greedy` takes the likeliest action, not a sample.
    An episode that reaches `max_steps` is cut there, with a warning. The result is `Scores`, or
    with `log_info` a `ScoresWithInfo`. With several agents it is `JointScores`.
    """
    check_params(policy)
    num_episodes = checked("num_episodes", num_episodes, int, at_least=1, at_most=MOST_EPISODES)
    cap = checked("max_steps", max_steps, int, at_least=1, at_most=MAX_INT32)
    greedy = checked("greedy", greedy, bool)
    names = checked("log_info", log_info, tuple, items=(str, ...))
    policy, adapted = placed(policy, env, env_options)
    each = getattr(adapted.spec, "logged", ())
    adapted, key = with_info(adapted, names), as_key(key)
    scores = play(policy, adapted, key, num_episodes, (*names, *each), greedy, cap)
    if each:
        returns = {name.removeprefix(RETURN_OF): scores.info[name] for name in each}
        return JointScores(*scores[:2], returns, {name: scores.info[name] for name in names})
    return scores if names else Scores(*scores[:2])


def placed(policy: Policy, env: Any, options: Mapping[str, Any] | None) -> tuple[Policy, Any]:
    """`policy` with the `moved` options that hold in `env`, and that adapted, if it can play it."""
    home, kept = policy.home, {}
    given = {} if options is None else checked("env_options", options, Mapping)
    if home and home.name == (env if isinstance(env, str) else None):
        given = dict(home.options) if options is None else given
        same = {n for n, x in given.items() if repr(x) == repr(home.options.get(n))}
        kept = {n: x for n, x in (policy.moved or {}).items() if options is None or n in same}
    traced = {name: x for name, x in given.items() if isinstance(x, jax.core.Tracer)}
    given = {name: x for name, x in given.items() if name not in traced}
    adapted = make_env(env, given, 0, policy.spec.reading)
    check_movable(adapted, traced)
    if not policy.spec.has_shapes_of(adapted.spec):
        raise ConfigError(
            f"env has {adapted.spec}, but the policy trained on {policy.spec}; pass the env and "
            "env_options of its training"
        )
    return policy.replace(moved=kept | traced or None), adapted  # type: ignore[attr-defined]


def play(
    policy: Policy,
    env: Any,
    key: Array,
    count: int,
    log_info: Sequence[str] = (),
    greedy: bool = False,
    cap: int = MAX_STEPS,
) -> ScoresWithInfo:
    """`evaluate`, on an environment that has been adapted and checked."""
    if is_on_host := isinstance(env, HostEnv):
        refuse_tracing("evaluate", policy, key)
    acting = Acting(policy, origin_of(key), env.spec, greedy)
    scores, info, cut = (_play_on_host if is_on_host else _play)(acting, env, count, cap)
    report = functools.partial(_report_cut, count=count, cap=cap)
    if not isinstance(cut, jax.core.Tracer):
        report(cut)
        if (np.asarray(scores.returns) == UNENDED).any():
            raise DivergedError(0, DivergedError.UNENDED)
    elif env.most_steps > cap:  # A callback would slow every mapped evaluation.
        jax.debug.callback(report, cut)
    by_name = {name: info[:, env.logged.index(name)] for name in log_info}
    return ScoresWithInfo(scores.returns, scores.lengths, by_name)


def _report_cut(cut: Any, count: int, cap: int) -> None:
    if cut:
        warnings.warn(
            f"{cut} of {count} episodes had not ended after max_steps = {cap:,}, and were cut "
            "there; give the environment a time limit (such as env_options.max_episode_steps), or "
            "raise max_steps",
            stacklevel=4,
        )


def scoring_key(seed: int) -> PRNGKeyArray:
    """The key that a run is scored with, whose episodes it has not trained on."""
    return jax.random.fold_in(jax.random.key(seed), 1)


def score_run(policy: Policy, env: Any, seed: Any, count: int, log_info: Sequence[str]) -> Metrics:
    """Every evaluation of a run has the same key, so that luck differs as little as it can."""
    return means_of(play(policy, env, scoring_key(seed), count, log_info))


@struct.dataclass
class Acting:
    """A policy that plays a batch of environments with these spaces."""

    policy: Policy
    origin: Origin
    spec: Spec = struct.field(pytree_node=False)
    greedy: bool = struct.field(pytree_node=False)

    def carries(self, count: int) -> Any:
        return jax.vmap(self.policy.initial_carry, axis_size=count)()

    @jax.jit
    def act(self, now: TimeStep, carry: Any, position: Any) -> tuple[Any, Any]:
        def one(now: TimeStep, carry: Any, key: PRNGKeyArray) -> tuple[Any, Any]:
            carry = select(now.first, self.policy.initial_carry(), carry)
            action, carry = self.policy._respond(
                now.observation, carry, key, self.greedy, now.reward
            )
            return self.spec.admitted(action), carry

        keys = key_at(self.origin, ACT, jnp.arange(len(now.first)), position)
        return jax.vmap(one)(now, carry, keys)

    def act_on_host(self, now: TimeStep, carry: Any, position: int) -> tuple[Any, Any]:
        action, carry = self.act(now, carry, position)
        if not is_finite(action := jax.tree.map(np.asarray, action)):
            raise FloatingPointError("the policy's action is not finite; check its weights")
        return action, carry


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _play(acting: Acting, env: CompiledEnv, count: int, cap: int) -> tuple[Scores, Any, Array]:
    """Each episode has an environment of its own."""
    keys = functools.partial(key_at, acting.origin, index=jnp.arange(count))
    env = moved(env, acting.policy.moved)

    def step(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        playing, position, state, now, carry, scores, info = loop
        action, carry = acting.act(now, carry, position)
        state, now = env.step(state, now.last, action, keys(STEP, position=position))
        counts = playing & ~now.first
        scores = Scores(scores.returns + masked(now.raw_reward, counts), scores.lengths + counts)
        info = select(playing, now.info, info)
        playing &= ~now.last & (now.raw_reward != UNENDED)
        return playing, position + 1, state, now, carry, scores, info

    zero = Scores(returns=jnp.zeros(count, jnp.float32), lengths=jnp.zeros(count, jnp.int32))
    state, now = env.reset(keys(START, position=0))
    start = (jnp.ones(count, bool), 0, state, now, acting.carries(count), zero, now.info)
    playing, *_, scores, info = lax.while_loop(lambda x: x[0].any() & (x[1] < cap), step, start)
    return scores, info, playing.sum()


def _play_on_host(acting: Acting, env: HostEnv, count: int, cap: int) -> tuple[Scores, Any, int]:
    returns, lengths = np.zeros(count, np.float64), np.zeros(count, np.int32)
    info, cut = np.zeros((count, len(env.logged)), np.float32), 0
    for rows in rows_of(acting, env, count, cap):
        counts = rows.is_new & ~rows.now.first
        episodes, cut = rows.episode[counts], cut + int((rows.is_cut & rows.is_new).sum())
        returns[episodes] += rows.now.raw_reward[counts]
        lengths[episodes] += 1
        if env.logged:
            info[episodes] = rows.now.info[counts]
    return Scores(jnp.asarray(returns, jnp.float32), jnp.asarray(lengths)), jnp.asarray(info), cut


class Rows(NamedTuple):
    """One timestep of each environment that `rows_of` plays."""

    now: TimeStep
    action: Any  # that led to it
    episode: np.ndarray
    is_new: np.ndarray  # and of an episode that counts
    is_cut: np.ndarray  # there, for its length


def rows_of(acting: Acting, env: Any, count: int, cap: int) -> Iterator[Rows]:
    """Of `width` environments, number `i` plays episodes `i`, `i + width` and so on."""
    width = getattr(env, "only_count", 0) or math.ceil(count / math.ceil(count / _MOST_HOST_ENVS))
    episode, age, position = np.arange(width), np.zeros(width, int), 0
    with contextlib.closing(open_pool(env, acting, width)) as pool:
        now, carry = pool.reset(), acting.carries(width)
        yield Rows(now, None, episode, episode < count, age > 0)
        while (episode < count).any():
            action, after = acting.act_on_host(now, carry, position)
            waiting = np.zeros(width, bool) if pool.waiting is None else pool.waiting
            carry = select(jnp.asarray(waiting), carry, after) if waiting.any() else after
            now, position = pool.step(action), position + 1
            age = (age + ~waiting) * ~now.first
            if (is_cut := (age >= cap) & ~now.last).any():
                pool.interrupt(is_cut)
            yield Rows(now, action, episode, (episode < count) & ~waiting, is_cut)
            episode = episode + width * (now.last | is_cut)


def open_pool(env: Any, acting: Acting, count: int) -> Any:
    """Environments of any kind, to be stepped from Python."""
    options = acting.policy.moved or {}
    if not isinstance(env, HostEnv):
        return Stepped(moved(env, options), acting.origin, count)
    # No training run starts its environments at this position, so none has seen these seeds.
    pool = env.open(seeds_at(acting.origin, np.arange(count), 2**32))
    pool.move(options)
    return pool


class Stepped:
    """A `CompiledEnv` as a `Pool`."""

    waiting = None

    def __init__(self, env: CompiledEnv, origin: Origin, count: int) -> None:
        def step(state: Any, last: Array, action: Any, position: Array) -> Any:
            return env.step(state, last, action, keys(STEP, position=position))

        keys = functools.partial(key_at, origin, index=np.arange(count))
        self._reset, self._step = jax.jit(lambda: env.reset(keys(START, position=0))), jax.jit(step)
        self._position = 0
        self._last: Any = None

    def reset(self) -> TimeStep:
        return self._shown(*self._reset())

    def step(self, action: Any) -> TimeStep:
        self._position += 1
        return self._shown(*self._step(self.state, self._last, action, self._position - 1))

    def interrupt(self, which: np.ndarray) -> None:
        self._last = self._last | which

    def close(self) -> None:
        self.state = None

    def _shown(self, state: Any, now: TimeStep) -> TimeStep:
        self.state, self._last = state, (now := jax.device_get(now)).last
        return now
