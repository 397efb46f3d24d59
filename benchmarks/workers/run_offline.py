"""jaxrl's gradient steps on a dataset of `variant` steps, and the memory that the dataset adds."""

import jax
import made_up
from common import finish, peak_mib, read_job, timed, variant

import jaxrl

settings, (seed,) = read_job(assumed={})
config = jaxrl.load_config(settings)
jaxrl.tune_cpu(config)


def trained(episodes: list) -> tuple[float, float]:
    train = jaxrl.extend.make_train(config, dataset=episodes)
    both = (timed(lambda: jax.block_until_ready(train(jax.random.key(seed))))[1] for _ in range(2))
    return next(both), next(both)


episodes = made_up.episodes(int(variant()))
size = sum(x.nbytes for episode in episodes for x in episode.values()) / 2**20
trained(episodes[:1])
before, (first, seconds) = peak_mib(), trained(episodes)
finish(
    ["jaxrl", "jax", "flax", "optax"],
    device=jax.devices()[0].device_kind,
    compile_seconds=first - seconds,
    steps_per_second=config.total_steps / seconds,
    peak_mib=peak_mib(),
    dataset_mib=size,
    added_mib=peak_mib() - before,
)
