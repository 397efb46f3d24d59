"""Many seeds from the command line, start-up and scoring included: one sweep, or a command each."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import finish, read_job, timed, variant

import jaxrl
from jaxrl.core.config.loading import to_toml

settings, seeds = read_job()
commands = [f"train run.toml --seed {seed}" for seed in seeds]
if variant() == "sweep":
    commands = [f"sweep run.toml --seed {seeds[0]} --seeds {len(seeds)}"]


def run() -> None:
    # An empty compilation cache, which the later commands profit from as a user's would.
    cache = {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": folder}
    for command in commands:
        line = [sys.executable, "-m", "jaxrl", *command.split()]
        subprocess.run(line, cwd=folder, env=os.environ | cache, stdout=sys.stderr, check=True)


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "run.toml").write_text(to_toml(jaxrl.load_config(settings)))
    _, seconds = timed(run)
speed = settings["total_steps"] * len(seeds) / seconds
finish(["jaxrl", "jax"], steps_per_second=speed, seconds=seconds)
