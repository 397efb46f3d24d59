"""`plot_goals`: where AMIGo's teacher sets its goals, as training goes on."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.amigo.config import Config
from jaxrl.amigo.goals import Rules
from jaxrl.amigo.learner import build
from jaxrl.amigo.policy import goal_probabilities
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context
from jaxrl.envs.making import make_env
from jaxrl.experiments.plots.figures import figure_file, styled, write_figure
from jaxrl.runs.loading import read_checkpoint
from jaxrl.runs.store.arrays import unflatten
from jaxrl.runs.store.folder import read_run
from jaxrl.runs.store.paths import as_folder


def plot_goals(
    run_dir: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    num_mazes: int = 3,
) -> Any:
    """Draw an AMIGo run's goal distribution, and return the Matplotlib figure.

    Each row is the start of one new maze. The columns are the teacher at the start of the run and
    after each fifth of it. `output` is a PNG, PDF or SVG file.
    """
    file, folder = figure_file(output), as_folder(run_dir)
    count = checked("num_mazes", num_mazes, int, at_least=1, at_most=20)
    config, info = read_run(folder)
    if not (isinstance(config, Config) and config.teacher):
        raise ConfigError(f"{folder} has no goals; give a run of AMIGo with its teacher")
    if "env" in info.own or not config.env.startswith(("grid:", "minigrid:")):
        raise ConfigError(f"{folder} trained on your own env; draw policy.goal_probabilities")
    algorithm, rules = build(config, Context(info.spec)), Rules.of(config, info.spec)
    like = jax.eval_shape(algorithm.init, jax.random.key(0)).teacher
    teacher = unflatten(read_checkpoint(folder, "latest")[1], like, "state.learner.teacher")
    rollouts = np.asarray(teacher.snapshot_rollouts)
    taken = [index for index in np.argsort(rollouts) if rollouts[index] >= 0]

    mazes = _new_mazes(make_env(config.env.removeprefix("mini"), config.env_options), count)
    over_mazes = jax.vmap(lambda w, grid: goal_probabilities(rules, w, grid), (None, 0))
    chances = jax.jit(jax.vmap(over_mazes, (0, None)))(teacher.snapshots, mazes["grid"])
    steps = [int(rollouts[index]) * config.steps_per_update for index in taken]
    with styled() as pyplot:
        figure = _draw(pyplot, mazes, np.asarray(chances)[taken], steps)
        write_figure(figure, file)
    pyplot.close(figure)
    return figure


def _new_mazes(env: Any, count: int) -> dict[str, np.ndarray]:
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(jax.jit(env.reset)(keys)[1].observation)


def _draw(pyplot: Any, mazes: Any, chances: np.ndarray, steps: Sequence[int]) -> Any:
    from matplotlib.ticker import EngFormatter

    from jaxrl.experiments.videos.scenes import maze

    across, down, width, height = chances.shape
    size = (1.6 * across + 0.8, 1.6 * down * height / width + 0.4)
    figure, panels = pyplot.subplots(
        down, across, figsize=size, layout="constrained", squeeze=False
    )
    for row, column in np.ndindex(down, across):
        panel, chance = panels[row, column], chances[column, row]
        picture = maze({name: x[row] for name, x in mazes.items()})
        panel.imshow(picture, extent=(-0.5, width - 0.5, height - 0.5, -0.5))
        x, y = np.indices(chance.shape)
        area = chance * (100 / width) ** 2 * 2
        panel.scatter(x, y, area, color="white", edgecolors="black", linewidths=0.3, alpha=0.8)
        panel.set_axis_off()
        if row == 0:
            panel.set_title(f"{EngFormatter(sep='', places=0)(steps[column])} steps")
    figure.supxlabel("The area of each dot is the chance that its cell is the goal.", size="medium")
    return figure
