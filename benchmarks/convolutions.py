"""Time one 3x3 layer of the IMPALA CNN, forward and backward, in each form and inside a loop."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.ops.kernels.convolution import convolve
from jaxrl.ops.kernels.images import Layer

FRAMES, SIDE, DEPTH, CALLS = 8, 32, 16, 16
OPERATIONS = 3 * 2 * FRAMES * SIDE**2 * 9 * DEPTH**2  # the output and both gradients


def gigaflops(layer: Callable[..., jax.Array], x: jax.Array, *weights: jax.Array) -> list[float]:
    """As separate calls, and as one loop. Each is the best of three."""
    once = jax.jit(jax.grad(lambda *given: jnp.square(layer(*given)).sum(), (0, 1, 2)))
    loop = jax.jit(lambda batches: lax.map(lambda one: once(one, *weights), batches))
    batches = jnp.stack([x] * CALLS)

    def best(run: Callable[[], object]) -> float:
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds.append(time.perf_counter() - start)
        return CALLS * OPERATIONS / min(seconds[1:]) / 1e9

    return [best(lambda: [once(x, *weights) for _ in range(CALLS)]), best(lambda: loop(batches))]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    shapes = [(FRAMES, SIDE, SIDE, DEPTH), (3, 3, DEPTH, DEPTH), (DEPTH,)]
    arrays = [jax.random.normal(jax.random.key(0), shape) for shape in shapes]
    layer = Layer(1, "SAME", rectifies=True)
    forms = {
        "XLA's own": layer.by_xla,
        "Matrix products": layer.by_products,
        "Native": partial(convolve, layer),
    }
    print("| Convolution | GFLOPS alone | In a loop |\n| --- | --- | --- |")
    for name, form in forms.items():
        print("| {} | {:.1f} | {:.1f} |".format(name, *gigaflops(form, *arrays)))


if __name__ == "__main__":
    main()
