"""The README's notebook cell, once JAX has started. Its compile time is its wait before training.

The variants are the same cell after `tune_cpu`, a second time, a second time with another seed and
rate, and in a new process after another has filled the cache.
"""

import os
import subprocess
import sys
import tempfile

import jax
from common import EPISODES, finish, peak_mib, read_job, timed, variant

import jaxrl

_FIRST_PROCESS = "JAXRL_BENCHMARK_FIRST_PROCESS"

settings, (seed,) = read_job(assumed={})
fields = {"env": settings["env"], "total_steps": settings["total_steps"]}


def cell() -> jaxrl.Result:
    train = jaxrl.a2c.make_train(jaxrl.a2c.Config(**fields))
    return jax.block_until_ready(train(jax.random.key(seed)))


if variant() == "tuned":
    jaxrl.tune_cpu(jaxrl.a2c.Config(**fields))
jax.block_until_ready(jax.random.key(0))
if variant() == "new process":
    jax.config.update("jax_enable_compilation_cache", True)
    if _FIRST_PROCESS not in os.environ:
        cache = tempfile.TemporaryDirectory()
        os.environ.update({"XDG_CACHE_HOME": cache.name, _FIRST_PROCESS: "1"})
        subprocess.run(sys.orig_argv, check=True, stdout=sys.stderr)
if variant() in ("again", "changed"):
    cell()
if variant() == "changed":
    fields["learning_rate"], seed = 1e-3, seed + 1

result, first = timed(cell)
seconds = sorted(timed(cell)[1] for _ in range(3))[1]
peak = peak_mib()
played = jaxrl.evaluate(result.policy, fields["env"], jax.random.key(2**31), num_episodes=EPISODES)
finish(
    ["jaxrl", "jax", "flax", "optax", "gymnax"],
    device=jax.devices()[0].device_kind,
    compile_seconds=max(first - seconds, 0),
    steps_per_second=int(result.metrics["step"][-1] - result.metrics["episodes"].sum()) / seconds,
    peak_mib=peak,
    returns=[float(played.returns.mean())],
)
