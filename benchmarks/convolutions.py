"""Time one 3x3 layer of the IMPALA CNN, forward and backward, by layout and inside a loop."""

import argparse
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrl.kernels.images import convolve

FRAMES, SIDE, DEPTH, CALLS = 8, 32, 16, 16
OPERATIONS = 3 * 2 * FRAMES * SIDE**2 * 9 * DEPTH**2  # the output and both gradients

Convolution = Callable[[jax.Array, jax.Array], jax.Array]


def native(*layout: str) -> Convolution:
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)


def gigaflops(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> tuple[float, float]:
    """As separate calls, and as one loop. Each is the best of three."""
    once = jax.jit(jax.grad(lambda *given: jnp.square(convolution(*given)).sum(), (0, 1)))
    loop = jax.jit(lambda batches: lax.map(lambda one: once(one, kernel), batches))
    batches = jnp.stack([x] * CALLS)

    def best(run: Callable[[], object]) -> float:
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds.append(time.perf_counter() - start)
        return CALLS * OPERATIONS / min(seconds[1:]) / 1e9

    return best(lambda: [once(x, kernel) for _ in range(CALLS)]), best(lambda: loop(batches))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    x = jax.random.normal(jax.random.key(0), (FRAMES, SIDE, SIDE, DEPTH))
    kernel = jax.random.normal(jax.random.key(1), (3, 3, DEPTH, DEPTH))
    channels_first = (x.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1))
    forms = {
        "XLA, channels last": (native("NHWC", "HWIO", "NHWC"), x, kernel),
        "XLA, channels first": (native("NCHW", "OIHW", "NCHW"), *channels_first),
        "jaxrl": (lambda *given: convolve(*given, 1, "SAME"), x, kernel),
    }
    print("| Convolution | GFLOPS alone | In a loop |\n| --- | --- | --- |")
    for name, form in forms.items():
        print("| {} | {:.1f} | {:.1f} |".format(name, *gigaflops(*form)))


if __name__ == "__main__":
    main()
