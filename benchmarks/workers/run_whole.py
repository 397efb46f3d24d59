"""One whole call of `fit` at its defaults, or of bare `train`, with compiling included."""

import tempfile

import jax
from common import finish, peak_mib, read_job, timed, variant

import jaxrl
from jaxrl.envs.gymnax.importing import import_gymnax

settings, (seed,) = read_job()
config = jaxrl.load_config(settings, seed=seed)
jaxrl.tune_cpu(config)
import_gymnax()


def run() -> jaxrl.Result:
    if variant() == "fit":
        return jaxrl.fit(config, folder)
    return getattr(jaxrl, config.algorithm).make_train(config)(jax.random.key(seed))


with tempfile.TemporaryDirectory() as folder:
    _, seconds = timed(lambda: jax.block_until_ready(run()))
finish(
    ["jaxrl", "jax", "orbax-checkpoint"],
    device=jax.devices()[0].device_kind,
    steps_per_second=config.total_steps / seconds,
    peak_mib=peak_mib(),
    seconds=seconds,
)
