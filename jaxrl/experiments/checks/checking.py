"""Whether a run compiles for a target and fits on it, and what it would exchange there."""

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import UserObjects
from jaxrl.experiments.checks import hlo, traces
from jaxrl.experiments.checks.targets import Target
from jaxrl.ops.kernels.forms import forced
from jaxrl.ops.kernels.plugins import is_installed
from jaxrl.training import memory
from jaxrl.training.runners.base import Program
from jaxrl.training.setup import make_envs, make_runner

# Triton's matrix products are chosen by timing them on the card.
_COMPILER_OPTIONS: dict[str, Any] = {"cuda": {"xla_gpu_enable_triton_gemm": False}, "tpu": {}}

_MARGIN = 3  # The compiler's figure has been up to 2.5 times the estimate.


class Report(NamedTuple):
    """`docs/accelerators.md` describes each figure."""

    target: str
    num_devices: int
    compiled: bool
    fits: bool | None  # None if the estimate is too near the limit to tell
    bytes_per_device: int
    estimated_bytes_per_device: int
    bytes_available: int
    bytes_exchanged: int
    host_trips_per_step: float
    kernels_per_update: int | None
    advice: str | None


def check(config: RunConfig, target: Target, *, may_compile: bool = True) -> tuple[Report, str]:
    """The report, and the programs' text. A `config` for one device gets all of the target's."""
    if config.num_devices + config.num_actor_devices > target.num_devices:
        actors = f" and {config.num_actor_devices} more act" * bool(config.num_actor_devices)
        raise ConfigError(
            f"num_devices = {config.num_devices}{actors}, but {target.name} has "
            f"{target.num_devices}; leave it out, or choose a larger --target"
        )
    if config.num_devices == 1:
        learning = max(target.num_devices - config.num_actor_devices, 1)
        config = dataclasses.replace(config, num_devices=learning)
    compiles = may_compile and is_installed(target.platform)
    mesh = target.mesh(config.num_devices, for_compiling=compiles)
    with forced("accelerator"):
        runner = make_runner(config, make_envs(config, UserObjects()), UserObjects(), mesh=mesh)
        parts = memory.needs(runner, config.num_devices)
        estimate = sum(part.bytes for part in parts)
        # A job far too large can take the compiler hours, or past what its counters hold.
        compiles &= estimate < 4 * target.memory
        built = {
            name: _build(program, mesh, target.platform, compiles)
            for name, program in runner.programs().items()
        }

    update, step = built["update"], built.get("step")
    measured = [x.bytes for x in built.values() if x.bytes is not None]
    compiles = len(measured) == len(built)
    # With a lag, an actor fills the next rollout while the learner runs.
    used = estimate if not compiles else sum(measured) if config.policy_lag else max(measured)
    fits: bool | None = used <= target.memory and not any(x.is_refused for x in built.values())
    if fits and not compiles and used * _MARGIN > target.memory:
        fits = None

    counts, together = update.counts, runner.algorithm.feed.together
    if together > 1 and not step:  # The program has a block of updates, and then a single one.
        counts = Counter({name: x // (together + 1) for name, x in counts.items()})
        counts["rollout_trips"] = counts["host_trips"]
    trips = counts["rollout_trips"] / runner.algorithm.feed.stretch
    trips += step.counts["host_trips"] if step else 0
    trips *= target.platform == "cuda"  # A TPU takes its branches by itself.
    trips += 1 + (runner.algorithm.actor.interrupts is not None) if step else 0
    steps = config.rollout_length * step.counts["kernels"] if step else 0
    report = Report(
        target=target.name,
        num_devices=config.num_devices,
        compiled=compiles,
        fits=fits,
        bytes_per_device=used,
        estimated_bytes_per_device=estimate,
        bytes_available=target.memory,
        bytes_exchanged=counts["bytes_exchanged"],
        host_trips_per_step=int(trips) if trips.is_integer() else trips,
        kernels_per_update=counts["kernels"] + steps or None,
        advice=None if fits else memory.advice(parts, target.memory),
    )
    return report, "\n".join(
        f"// The program of each {name}\n{x.text}" for name, x in built.items()
    )


class _Built(NamedTuple):
    text: str
    counts: Counter[str]
    bytes: int | None = None
    is_refused: bool = False  # by the compiler, for its size


def _build(program: Program, mesh: Any, platform: str, compiles: bool) -> _Built:
    def placed(spec: Any, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    layout = jax.tree.broadcast(program.layout, program.arguments)
    traced = program.function.trace(*jax.tree.map(placed, layout, program.arguments))
    lowered = traced.lower(lowering_platforms=(platform,))
    counts = traces.count(traced.jaxpr.jaxpr)
    if not compiles:
        return _Built(lowered.as_text(), counts)
    try:
        compiled = lowered.compile(_COMPILER_OPTIONS[platform])
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _Built(lowered.as_text(), counts, is_refused=True)
    text, sizes = compiled.as_text(), compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    used = held + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
    return _Built(text, hlo.count(text) if platform == "cuda" else counts, used)
