"""`sweep`: seeds x settings, each trained into an ordinary run folder and then scored."""

import contextlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl.core.config.files import ConfigSource
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.tracing import floats_among, program_of
from jaxrl.core.criteria import RETURN, Criterion, logged_score
from jaxrl.core.errors import ConfigError
from jaxrl.core.fingerprints import fingerprints
from jaxrl.core.records import UserObjects
from jaxrl.experiments.sweeps.batches import jobs_for
from jaxrl.experiments.sweeps.grid import expand
from jaxrl.experiments.sweeps.outputs import Member, Sweep, ranked, write_table
from jaxrl.runs.callbacks import check_logged, checked_callback, guarded
from jaxrl.runs.job import Job
from jaxrl.runs.options import Cadence, Options
from jaxrl.runs.process.signals import StopRequest
from jaxrl.runs.store.folder import RunInfo, hold, read_json
from jaxrl.runs.store.outcomes import Outcome, read_outcome, write_outcome
from jaxrl.runs.store.paths import as_folder, write_whole
from jaxrl.runs.store.resuming import claim, has_progress, note_edits, refuse_edited
from jaxrl.training.caching import compilation_cached
from jaxrl.training.setup import prepare

FORMAT_VERSION = 1
MARKER = "sweep.json"


def sweep(
    config: RunConfig | ConfigSource | Sequence[Any],
    run_dir: str | os.PathLike[str],
    *,
    seeds: int | Iterable[int] = 1,
    vary: Mapping[str, Iterable[Any]] | None = None,
    variants: Sequence[Mapping[str, Any]] | None = None,
    env: Any = None,
    test_env: Any = None,
    network: Any = None,
    optimizer: Any = None,
    critic: Any = None,
    dataset: Any = None,
    rank_by: str = RETURN,
    eval_every_steps: int | None = None,
    eval_episodes: int = 100,
    callback: Any = None,
    progress: bool = True,
) -> Sweep:
    """Train every combination of `seeds` and the settings in `vary`, and rank them.

    `config` may be a list of configs or presets. `seeds` is a list, or a count from `config.seed`
    on. `vary` maps a setting, "algorithm" or an entry like "env_options.gravity" to its values, and
    `variants` is a plain list of settings to try. `rank_by` is any logged metric, after `min:` if
    less is better. Seeds and float settings share one program over all devices; other settings and
    host environments take turns. Call it again to resume, or with more seeds, values or steps to
    add to it. The other arguments are as in `fit`.
    """
    folder, own = (
        as_folder(run_dir),
        UserObjects(env, test_env, network, optimizer, critic, dataset),
    )
    points = {folder / x.name: x for x in expand(config, seeds, vary, variants)}
    cadence = Cadence(eval_every_steps=eval_every_steps, eval_episodes=eval_episodes).checked()
    criterion = Criterion.of(rank_by)
    # Without periodic evaluations, the best checkpoint goes by training returns.
    picks = criterion != Criterion() and bool(eval_every_steps or not criterion.is_evaluated)
    options = Options(cadence, checked_callback(callback), criterion if picks else None, progress)
    if jax.process_count() > 1:
        raise ConfigError("a sweep uses the devices of one host; give each host a sweep of its own")
    varied = {name for point in points.values() for name in point.settings}
    configs = {run: point.config for run, point in points.items()}
    programs = []
    for runs in _grouped(configs, varied):
        check_logged(criterion, runner := prepare(configs[runs[0]], own, varied=varied))
        code = fingerprints(runner.config, own)
        programs.append(
            (runs, runner, RunInfo(runner.envs.train.spec, own.names, fingerprints=code))
        )
    wanted = {run: _asked(x, cadence.eval_episodes, criterion) for run, x in configs.items()}
    outcomes: dict[Path, Outcome] = {}

    with hold(folder, MARKER, "sweep"), compilation_cached():
        if not (folder / MARKER).exists():
            write_whole(folder / MARKER, json.dumps({"format_version": FORMAT_VERSION}).encode())
        read_json(folder / MARKER, FORMAT_VERSION)
        for run, info in (
            (x, info) for runs, _, info in programs for x in filter(has_progress, runs)
        ):
            with claim(run, configs[run], info):  # to refuse changes before any training
                if outcome := read_outcome(run, wanted[run]):
                    outcomes[run] = outcome
                (refuse_edited if outcome else note_edits)(run, info)

        for number, (runs, runner, info) in enumerate(programs, 1):
            left = {x: configs[x] for x in runs if x not in outcomes}
            floats = floats_among(runner.config, varied)
            traced = [n for n in floats if len({getattr(configs[x], n) for x in runs}) > 1]
            watched = options._replace(callback=guarded(options.callback, runner, own))
            with contextlib.closing(jobs_for(runner, left, traced, info, watched)) as jobs:
                for job, batch in jobs:
                    with StopRequest() as stop:
                        job.run(
                            stop, f"{len(left)} runs of group {number} of {len(programs)}, {batch}"
                        )
                        for run, outcome in _outcomes(job, criterion):
                            write_outcome(run, wanted[run], outcomes.setdefault(run, outcome))

        members = [
            Member(run, x.settings, x.config.seed, *outcomes[run]) for run, x in points.items()
        ]
        found = ranked(members, {run: x.env for run, x in configs.items()}, criterion)
        write_table(folder, found)
    return found


def _outcomes(job: Job, criterion: Criterion) -> Iterator[tuple[Path, Outcome]]:
    """Of those of its runs that have ended."""
    for index, (run, policy) in enumerate(zip(job.runs, job.policies(), strict=True)):
        if run.failure:
            yield run.writer.folder, Outcome(diverged_at=run.failure.step)
        elif run.stopped_with or job.now.is_over:
            if criterion.is_evaluated:
                means = job.group.score(index, policy, job.options.cadence.eval_episodes)
                score = means[criterion.metric]
            else:
                steps, values = (
                    [x[n] for x in run.history.rows] for n in ("step", criterion.metric)
                )
                score = logged_score(steps, values, run.history.logged_until)
            yield run.writer.folder, Outcome(score)


def _asked(config: RunConfig, episodes: int, criterion: Criterion) -> dict[str, Any]:
    """What a member's score is for."""
    unset = {"stop_at_return": math.inf, "total_episodes": 0}
    given = {n: getattr(config, n) for n, x in unset.items() if getattr(config, n, x) != x}
    given |= {} if criterion == Criterion() else {"rank_by": str(criterion)}
    return {"total_steps": config.total_steps, "eval_episodes": episodes} | given


def _grouped(configs: dict[Path, RunConfig], varied: set[str]) -> list[list[Path]]:
    groups = defaultdict(list)
    for run, config in configs.items():
        groups[program_of(config, varied)].append(run)
    return list(groups.values())
