"""d3rlpy's gradient steps on a dataset of `variant` steps."""

import d3rlpy
import made_up
from common import finish, peak_mib, read_job, timed, variant

settings, (seed,) = read_job(assumed={})
d3rlpy.seed(seed)
episodes = [
    d3rlpy.dataset.Episode(x["observations"][:-1], x["actions"], x["rewards"][:, None], False)
    for x in made_up.episodes(int(variant()))
]
dataset = d3rlpy.dataset.create_infinite_replay_buffer(episodes)
layers = d3rlpy.models.VectorEncoderFactory(settings["hidden_sizes"])
if settings["algorithm"] == "bc":
    config = d3rlpy.algos.BCConfig(settings["batch_size"], encoder_factory=layers)
else:
    each = {f"{x}_encoder_factory": layers for x in ("actor", "critic", "value")}
    config = d3rlpy.algos.IQLConfig(settings["batch_size"], **each)
model, quiet = config.create(), d3rlpy.logging.NoopAdapterFactory()


def fit(steps: int) -> None:
    model.fit(dataset, steps, steps, logger_adapter=quiet, show_progress=False)


fit(20)
_, seconds = timed(lambda: fit(settings["total_steps"]))
finish(
    ["d3rlpy", "torch"],
    device="cpu",
    steps_per_second=settings["total_steps"] / seconds,
    peak_mib=peak_mib(),
)
