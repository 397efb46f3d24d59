"""Steps with a full replay buffer, taking turns with one of a tenth the size."""

import jax
import numpy as np
from common import finish, peak_mib, read_job, timed

import jaxrl
from jaxrl.core.records import UserObjects
from jaxrl.training.setup import prepare

TURNS = 20

settings, (seed,) = read_job(assumed={})
config = jaxrl.load_config(settings)
jaxrl.tune_cpu(config)
runs, count = {}, np.int32(config.num_updates // TURNS)
for size in (config.buffer_size, config.buffer_size // 10):
    changes = {"buffer_size": size, "warm_up_steps": size, "total_steps": size + config.total_steps}
    runner = prepare(jaxrl.load_config(config, **changes), UserObjects())
    advance = jax.jit(runner.advance, donate_argnums=0)
    state = jax.jit(runner.init)(jax.random.key(seed))
    runs[size] = advance, advance(state, np.int32(runner.config.warm_up_updates), np.True_)

seconds = dict.fromkeys(jax.block_until_ready(runs), 0.0)
for size in [*runs] * TURNS:
    advance, state = runs[size]
    state, spent = timed(lambda: jax.block_until_ready(advance(state, count, np.True_)))  # noqa: B023
    runs[size], seconds[size] = (advance, state), seconds[size] + spent

speeds = {size: TURNS * int(count) * config.steps_per_update / x for size, x in seconds.items()}
finish(
    ["jaxrl", "jax"],
    device=jax.devices()[0].device_kind,
    steps_per_second=speeds.pop(config.buffer_size),
    peak_mib=peak_mib(),
    rivals={f"{size:,} steps": x for size, x in speeds.items()},
)
