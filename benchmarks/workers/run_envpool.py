"""An envpool pool alone, stepped with random actions that are drawn beforehand."""

import envpool
import numpy as np
from common import finish, peak_mib, read_job, timed

settings, (seed,) = read_job(assumed={})
count = settings["num_envs"]
# jaxrl counts lives itself, so its pool has this off too.
options = settings["env_options"] | {"episodic_life": False}
name = settings["env"].removeprefix("envpool:")
pool = envpool.make(name, "gymnasium", num_envs=count, seed=seed * count, **options)
pool.reset()
shape = (settings["total_steps"] // count, count)
actions = np.random.default_rng(seed).integers(pool.action_space.n, size=shape, dtype=np.int32)


def play() -> None:
    for action in actions:
        pool.step(action)


_, seconds = timed(play)
finish(["envpool"], device="cpu", steps_per_second=actions.size / seconds, peak_mib=peak_mib())
