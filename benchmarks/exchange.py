"""Count what one update exchanges between devices, and predict the efficiency of a TPU v4 pod.

The counts are read from the learner's program; nothing runs. Efficiency is computing divided by
computing and exchanging, when each chip has the preset's whole batch. The link figures are from
*How to Scale Your Model* (Austin et al., 2025).

- A chip computes at a tenth of its peak, which is a guess for such small layers.
- Each all-reduce sends twice its bytes over three links, and crosses the slice twice.
- Acting and stepping are left out. They exchange nothing, so a whole run scales better.
"""

import argparse
import math
from collections import Counter
from typing import Any
from unittest import mock

import jax
from jax.extend.core import jaxprs_in_params

import jaxrl
from jaxrl.core.records import UserObjects
from jaxrl.ops.kernels.native import building
from jaxrl.training.learning.algorithm import build_algorithm
from jaxrl.training.setup import make_envs, make_runner

FLOPS, LINK_BYTES_PER_SECOND, HOP_SECONDS = 0.1 * 275e12, 45e9, 1e-6
SLICES = ((2, 2, 2), (4, 8, 8), (8, 16, 16))
PRESETS = ["ppo/breakout", "a2c/atari", "ppo/atari", "impala/atari", "ppo/procgen_easy"]


def count(jaxpr: Any, times: int = 1) -> Counter[str]:
    """All-reduces, their bytes, and the operations of matrix products."""
    total: Counter[str] = Counter()
    previous = ""
    for equation in jaxpr.eqns:
        inputs = [x.aval for x in equation.invars]
        if equation.primitive.name == "psum":
            total["reductions"] += times * (previous != "psum")  # XLA joins a tree's leaves.
            total["bytes"] += times * sum(x.size * x.dtype.itemsize for x in inputs)
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(inputs[0].shape[axis] for axis in summed)
            total["operations"] += times * 2 * depth * equation.outvars[0].aval.size
        inners = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            # A CPU's form of a kernel, in which a convolution is a matrix product.
            inners = [
                next(x for x, on in zip(inners, platforms, strict=True) if not on or "cpu" in on)
            ]
        for inner in inners:
            total += count(inner, times * equation.params.get("length", 1))
        previous = equation.primitive.name
    return total


def one_update(preset: str) -> Counter[str]:
    config, key = jaxrl.load_config(preset), jax.random.key(0)
    runner = make_runner(config, make_envs(config, UserObjects()), UserObjects())
    state = jax.eval_shape(runner.init, key)
    if runner.is_on_host:
        rollout = runner.shapes(config.num_envs).trajectory
    else:
        rollout = jax.eval_shape(runner.collect, state, state.actors).trajectory
    learn = build_algorithm(config, runner.context._replace(axis_name="chips")).learn
    return count(jax.make_jaxpr(learn, axis_env=[("chips", 2)])(state.learner, rollout, key))


def efficiency(counts: Counter[str], shape: tuple[int, ...]) -> float:
    chips, hops = math.prod(shape), 2 * sum(side - 1 for side in shape)
    computing = counts["operations"] / FLOPS
    sending = 2 * (chips - 1) / chips * counts["bytes"] / (len(shape) * LINK_BYTES_PER_SECOND)
    return computing / (computing + sending + counts["reductions"] * hops * HOP_SECONDS)


@mock.patch.object(building, "is_available", lambda _: False)  # A native layer hides its products.
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    presets = parser.parse_args().presets
    jax.config.update("jax_platforms", "cpu")
    sizes = " | ".join(f"{math.prod(shape):,} chips" for shape in SLICES)
    print(f"| Preset | Bytes | All-reduces | GFLOP | {sizes} |\n" + "| --- " * 7 + "|")
    for preset in presets:
        counts = one_update(preset)
        predicted = " | ".join(f"{efficiency(counts, shape):.0%}" for shape in SLICES)
        print(
            f"| `{preset}` | {counts['bytes']:,} | {counts['reductions']} | "
            f"{counts['operations'] / 1e9:,.0f} | {predicted} |"
        )


if __name__ == "__main__":
    main()
