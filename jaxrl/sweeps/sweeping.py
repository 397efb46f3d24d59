"""`sweep`: seeds x settings, each trained into an ordinary run folder and then scored."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl.core.config import RunConfig
from jaxrl.core.config_files import ConfigSource
from jaxrl.core.config_text import to_toml
from jaxrl.core.criteria import RETURN, Criterion, final_value
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.fingerprints import fingerprints
from jaxrl.core.records import UserObjects
from jaxrl.core.settings import settings_of
from jaxrl.core.tracing import derived
from jaxrl.networks.policy import Policy
from jaxrl.process.caching import compilation_cached
from jaxrl.runners.base import Runner
from jaxrl.runners.mapped import MappedRunner, can_be_mapped
from jaxrl.runners.setup import prepare
from jaxrl.runs import evaluation
from jaxrl.runs.fitting import fit
from jaxrl.runs.job import Cadence
from jaxrl.runs.watching import check_logged, checked_callback, guarded
from jaxrl.store.folder import RunInfo, hold, read_json
from jaxrl.store.outcomes import Outcome, read_outcome, write_outcome
from jaxrl.store.paths import as_folder, write_whole
from jaxrl.store.resuming import claim, has_progress, note_edits, refuse_edited
from jaxrl.sweeps import results
from jaxrl.sweeps.batches import Options, read_seats, train_together
from jaxrl.sweeps.grid import expand
from jaxrl.sweeps.results import Member, Sweep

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
    folder, own = as_folder(run_dir), UserObjects(env, test_env, network, optimizer)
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
    groups = _grouped(configs, varied)
    runners: dict[Path, Runner] = {}
    code: dict[Path, dict[str, str]] = {}
    for runs in groups:
        runners |= dict.fromkeys(runs, runner := prepare(configs[runs[0]], own, varied=varied))
        check_logged(criterion, runner)
        code |= dict.fromkeys(runs, fingerprints(runner.config, own))
    outcomes: dict[Path, Outcome] = {}

    def info(run: Path) -> RunInfo:
        return RunInfo(runners[run].envs.train.spec, own.names, fingerprints=code[run])

    def finish(run: Path, end: Policy | DivergedError, metrics: Mapping[str, Any]) -> None:
        if isinstance(end, DivergedError):
            outcomes[run] = Outcome(diverged_at=end.step)
        elif criterion.is_evaluated:
            played = (end, runners[run].envs.train, configs[run], cadence.eval_episodes)
            outcomes[run] = Outcome(evaluation.score_run(*played)[criterion.metric])
        else:
            curve = (metrics.get(name, ()) for name in ("step", criterion.metric))
            outcomes[run] = Outcome(final_value(*curve))
        write_outcome(run, asked(configs[run], cadence.eval_episodes, criterion), outcomes[run])

    with hold(folder, MARKER, "sweep"), compilation_cached():
        if not (folder / MARKER).exists():
            write_whole(folder / MARKER, json.dumps({"format_version": FORMAT_VERSION}).encode())
        read_json(folder / MARKER, FORMAT_VERSION)
        for run in filter(has_progress, configs):
            with claim(run, configs[run], info(run)):  # to refuse changes before any training
                wanted = asked(configs[run], cadence.eval_episodes, criterion)
                if outcome := read_outcome(run, wanted):
                    outcomes[run] = outcome
                (refuse_edited if outcome else note_edits)(run, info(run))

        for number, runs in enumerate(groups, 1):
            runner, left = runners[runs[0]], {x: configs[x] for x in runs if x not in outcomes}
            has_company = len(left) > 1 or any(run.name in read_seats(folder) for run in left)
            if has_company and can_be_mapped(runner, left.values()):
                floats = floats_among(runner.config, varied)
                traced = [n for n in floats if len({getattr(configs[x], n) for x in runs}) > 1]
                title = f"{len(left)} runs of group {number} of {len(groups)}"
                mapped = MappedRunner(runner, traced)
                train_together(
                    mapped,
                    left,
                    info(runs[0]),
                    finish,
                    title,
                    options._replace(callback=guarded(options.callback, runner, own)),
                )
                continue
            for run, settings in left.items():
                try:
                    result = fit(settings._inheriting(), run, **options.for_fit(), **own._asdict())
                    finish(run, result.policy, result.metrics)
                except DivergedError as error:
                    finish(run, error, {})

        members = [
            Member(run, x.settings, x.config.seed, *outcomes[run]) for run, x in points.items()
        ]
        envs = {run: x.env for run, x in configs.items()}
        results.write_table(folder, found := results.ranked(members, envs, criterion))
    return found


def asked(config: RunConfig, episodes: int, criterion: Criterion) -> dict[str, Any]:
    """What a member's score is for."""
    unset = {"stop_at_return": math.inf, "total_episodes": 0}
    given = {n: getattr(config, n) for n, x in unset.items() if getattr(config, n, x) != x}
    given |= {} if criterion == Criterion() else {"rank_by": str(criterion)}
    return {"total_steps": config.total_steps, "eval_episodes": episodes} | given


def floats_among(config: RunConfig, names: Iterable[str]) -> list[str]:
    """Those that a program can take as arguments, as it cannot a schedule or None."""
    known = settings_of(type(config)).items()
    floats = (name for name, x in known if name in names and x.kind is float)
    return [name for name in floats if type(getattr(config, name)) is float]


def program_of(config: RunConfig, varied: Iterable[str]) -> tuple[str, str]:
    """It is equal for configs that differ only in their seeds and `varied` float settings."""
    without = ["seed", *floats_among(config, varied)]
    return to_toml(config, without=without), repr(derived(config))


def _grouped(configs: dict[Path, RunConfig], varied: set[str]) -> list[list[Path]]:
    groups = defaultdict(list)
    for run, config in configs.items():
        groups[program_of(config, varied)].append(run)
    return list(groups.values())
