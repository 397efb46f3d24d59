"""Estimating a run's memory from its shapes, and refusing one that cannot fit."""

import math
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from jaxrl.core.config.parts import MinibatchConfig
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.machine import usable_memory
from jaxrl.core.text import size
from jaxrl.envs.hosted import HostEnv
from jaxrl.feeds import Offline, Replay
from jaxrl.ops.kernels.plugins import will_use_accelerator
from jaxrl.training.learning.algorithm import Algorithm
from jaxrl.training.learning.descent import width_of
from jaxrl.training.runners.base import Runner

_BYTES_BESIDE_OBSERVATION = 16  # at the least: action, reward, value and log-probability
_BYTES_BESIDE_ACTION = 10  # in a buffer: a reward, two flags and a priority

_BUFFER = "buffer_size"
_SHARE_TO_SAVE = 0.5  # of a buffer's size, in the host's memory, at the most


class Need(NamedTuple):
    """A part of one device's memory."""

    what: str
    bytes: int
    settings: str  # to lower


def needs(runner: Runner, num_devices: int) -> list[Need]:
    """Largest first. `docs/accelerators.md` compares their sum with the compiler's figure."""
    config, env, algorithm = runner.config, runner.envs.train, runner.algorithm
    if is_host := runner.is_on_host:
        state, observation = None, jax.eval_shape(env.spec.blank_observation)
    else:
        state, timestep = jax.eval_shape(lambda: env.reset(jax.random.key(0)[None]))
        observation = timestep.observation
    learner, carry = jax.eval_shape(
        lambda: (algorithm.init(jax.random.key(0)), algorithm.actor.init_carry())
    )
    has_two = is_host and config.policy_lag
    rollout = (1 + has_two) * (_BYTES_BESIDE_OBSERVATION + bytes_of(observation))
    per_env = bytes_of((state, observation, carry))
    test_rows = runner.num_test_envs * algorithm.feed.stretch
    num_envs = config.num_envs * (1 + config.resets_per_rollout) + runner.num_test_envs
    # Beside the learner's state there are gradients, and on the host its next state.
    weights = (1 + is_host) * bytes_of(learner) + bytes_of(learner.params)
    parts = [
        Need(
            f"a rollout of num_envs x rollout_length = {config.num_envs:,} x "
            f"{config.rollout_length:,} rows" + ", twice over with policy_lag = 1," * has_two,
            rollout * config.steps_per_update // num_devices,
            "num_envs or rollout_length",
        ),
        Need(
            "a gradient step",
            _gradient_step_bytes(config, algorithm) * config.num_devices // num_devices,
            "microbatch_size, rollout_length, any num_epochs or the network's size",
        ),
        Need("the learner's state", weights, algorithm.sized_by),
        Need(
            "the environments' state",
            (per_env * num_envs + _BYTES_BESIDE_OBSERVATION * test_rows) // num_devices,
            "num_envs, num_test_envs or resets_per_rollout",
        ),
    ]
    if runner.context.dataset is not None:
        parts.append(Need("the dataset", bytes_of(runner.context.dataset), "its size"))
    if isinstance(algorithm.feed, Replay):
        buffer = algorithm.feed.buffer
        action = sum(4 * math.prod(x.shape) for x in jax.tree.leaves(env.spec.action_parts))
        row = bytes_of(observation) // buffer.frame_stack + action + _BYTES_BESIDE_ACTION
        rows = buffer.capacity * config.num_envs
        what = f"a replay buffer of {rows:,} steps"
        parts.append(Need(what, row * rows // num_devices, _BUFFER))
    return sorted(parts, key=lambda part: -part.bytes)


def _gradient_step_bytes(config: RunConfig, algorithm: Algorithm) -> int:
    actor, length, shuffled = algorithm.actor, algorithm.feed.stretch, 0
    if isinstance(config, MinibatchConfig):  # whose narrow rows are all made ready together
        length = length if actor.recurrent else 1
        shuffled = 2 * _BYTES_BESIDE_OBSERVATION * config.num_epochs * config.steps_per_update
    rows = config.minibatch_size // config.num_devices
    if isinstance(algorithm.feed, Replay | Offline):
        length = algorithm.feed.buffer.sequence_length or 1
        rows *= length
    width = width_of(length, max(1, rows // length), actor.microbatch_size)
    return actor.bytes_per_row * length * width + shuffled // config.num_devices


def advice(parts: list[Need], room: int) -> str:
    """For a run that does not fit: its largest part, and any other that would not fit alone."""
    named = [parts[0], *(part for part in parts[1:] if part.bytes > room)]
    return "; ".join(f"{x.what} takes {size(x.bytes)}, so lower {x.settings}" for x in named)


def refuse_what_cannot_fit(runner: Runner) -> None:
    config = runner.config
    # The size of a user's own `pmap` is not known yet.
    is_own_map = runner.mesh is None and runner.axis_name is not None
    num_devices = jax.device_count() if is_own_map else config.num_devices
    hosts = jax.process_count() if num_devices > 1 else 1

    counts = (config.num_envs, runner.num_test_envs)
    pools = sum(
        getattr(x, "bytes_per_env", 0) * n for x, n in zip(runner.envs, counts, strict=True)
    )
    if pools // hosts > (memory := usable_memory()):
        raise ConfigError(
            f"the environments themselves take {size(pools // hosts)}, but there is "
            f"{size(memory)} of memory; lower num_envs or num_test_envs"
        )
    for env, count, threads in zip(runner.envs, counts, (config.num_actor_threads, 1), strict=True):
        if isinstance(env, HostEnv):
            env.check_count(count // hosts // (threads if env.only_count else 1))
    parts, room = needs(runner, num_devices), memory_per_device(max(1, num_devices // hosts))
    if (total := sum(part.bytes for part in parts)) > room:
        raise ConfigError(
            f"the run needs about {size(total)} of memory on each device, but there is "
            f"{size(room)}: {advice(parts, room)}"
        )
    if getattr(config, "checkpoint_buffer", False):
        whole = sum(part.bytes for part in parts if part.settings == _BUFFER) * num_devices
        held = total * num_devices // hosts if not will_use_accelerator() else 0
        if (needed := pools // hosts + held + int(_SHARE_TO_SAVE * whole)) > memory:
            raise ConfigError(
                f"the run needs about {size(needed)} of memory while it saves its replay buffer of "
                f"{size(whole)}, but there is {size(memory)}; lower buffer_size, or set "
                "checkpoint_buffer = false"
            )


def memory_per_device(count: int) -> int:
    """The bytes of each, when `count` of this host's devices are in use."""
    own = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return own or usable_memory() // count


def bytes_of(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
