"""Scoring a policy on whole episodes."""

import contextlib
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl.core.config.run import MAX_INT32
from jaxrl.core.config.settings import checked
from jaxrl.core.criteria import evaluation_names
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.records import UNENDED, CompiledEnv, Metrics, TimeStep
from jaxrl.core.spaces import Spec
from jaxrl.envs.blow_ups import is_finite
from jaxrl.envs.hosted import HostEnv, refuse_tracing
from jaxrl.envs.making import make_env, with_info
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
    The `env` that the policy trained on gets the same `env_options`, unless you give others.
    `greedy` takes the likeliest action, not a sample.
    An episode that reaches `max_steps` is cut there, with a warning. The result is `Scores`, or
    with `log_info` a `ScoresWithInfo`.
    """
    check_params(policy)
    num_episodes = checked("num_episodes", num_episodes, int, at_least=1, at_most=MOST_EPISODES)
    cap = checked("max_steps", max_steps, int, at_least=1, at_most=MAX_INT32)
    greedy = checked("greedy", greedy, bool)
    names = checked("log_info", log_info, tuple, items=(str, ...))
    adapted = with_info(env_for(policy, env, env_options), names)
    scores = play(policy, adapted, as_key(key), num_episodes, names, greedy, cap)
    return scores if names else Scores(*scores[:2])


def env_for(policy: Policy, env: Any, options: Mapping[str, Any] | None) -> Any:
    """`env`, adapted, if `policy` can play it."""
    if options is None and policy.home:
        is_home = policy.home.name == (env if isinstance(env, str) else None)
        options = policy.home.options if is_home else None
    adapted = make_env(env, checked("env_options", options or {}, Mapping), 0, policy.spec.reading)
    if not policy.spec.has_shapes_of(adapted.spec):
        raise ConfigError(
            f"env has {adapted.spec}, but the policy trained on {policy.spec}; pass the env and "
            "env_options of its training"
        )
    return adapted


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
            act = functools.partial(self.policy.act, greedy=self.greedy, reward=now.reward)
            carry = select(now.first, self.policy.initial_carry(), carry)
            action, carry = act(now.observation, carry, key)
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
    """Of `width` environments, number `i` plays episodes `i`, `i + width` and so on."""
    width = math.ceil(count / math.ceil(count / _MOST_HOST_ENVS))
    episode, age, position, cut = np.arange(width), np.zeros(width, int), 0, 0
    returns, lengths = np.zeros(count, np.float64), np.zeros(count, np.int32)
    info = np.zeros((count, len(env.logged)), np.float32)
    # No training run starts its environments at this position, so none has seen these seeds.
    with contextlib.closing(env.open(seeds_at(acting.origin, episode, 2**32))) as pool:
        now, carry = pool.reset(), acting.carries(width)
        while (playing := episode < count).any():
            action, carry = acting.act_on_host(now, carry, position)
            now, position = pool.step(action), position + 1
            counts = playing & ~now.first
            returns[episode[counts]] += now.raw_reward[counts]
            lengths[episode[counts]] += 1
            if env.logged:
                info[episode[counts]] = now.info[counts]
            age = (age + 1) * ~now.first
            if (is_cut := (age >= cap) & ~now.last).any():
                pool.interrupt(is_cut)
                cut += int((is_cut & playing).sum())
            episode = episode + width * (now.last | is_cut)
    return Scores(jnp.asarray(returns, jnp.float32), jnp.asarray(lengths)), jnp.asarray(info), cut
