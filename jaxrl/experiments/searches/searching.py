"""`tune`: search for settings, and score the winner on seeds that had no part in choosing it."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.config.files import ConfigSource
from jaxrl.core.config.loading import load_config, to_toml
from jaxrl.core.config.parts import EpisodeConfig
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import checked, settings_of
from jaxrl.core.criteria import RETURN, Criterion
from jaxrl.core.errors import ConfigError, missing_extra
from jaxrl.core.fingerprints import fingerprints
from jaxrl.core.records import UserObjects
from jaxrl.core.text import plain
from jaxrl.experiments.results.scales import Ranges, given_ranges, published_ranges
from jaxrl.experiments.results.statistics import Interval, mean_over_runs
from jaxrl.experiments.searches import outputs
from jaxrl.experiments.searches.folder import BASE, MARKER, claim
from jaxrl.experiments.searches.outputs import Search
from jaxrl.experiments.searches.ranges import Range, is_traced, ranges_of
from jaxrl.experiments.searches.trials import Scoring, Trainer
from jaxrl.experiments.sweeps.grid import changed
from jaxrl.experiments.sweeps.outputs import Sweep
from jaxrl.experiments.sweeps.sweeping import sweep
from jaxrl.ops.kernels.sizes import runs_at_once
from jaxrl.runs.store.folder import hold
from jaxrl.runs.store.paths import as_folder, is_local, write_whole
from jaxrl.training.caching import compilation_cached
from jaxrl.training.evaluation import MOST_EPISODES

_MOST_TRIALS, _MOST_SEEDS, _MOST_ROUNDS = 100_000, 1024, 1000
_LEAST_GENERATIONS = 4  # of trials, so that the sampler and the pruner have earlier ones to go by


def tune(
    config: RunConfig | ConfigSource,
    run_dir: str | os.PathLike[str],
    search: Mapping[str, Any],
    *,
    trials: int = 64,
    seeds: int = 2,
    final_seeds: int = 8,
    envs: Sequence[str] | None = None,
    normalize: Any = None,
    rank_by: str = RETURN,
    rounds: int | None = None,
    population: bool = False,
    trials_at_once: int | None = None,
    eval_episodes: int = 20,
    sampler: Any = None,
    pruner: Any = None,
    env: Any = None,
    network: Any = None,
    optimizer: Any = None,
    critic: Any = None,
    dataset: Any = None,
    progress: bool = True,
) -> Search:
    """Search for the settings that score best, into a folder. Call again to resume or add trials.

    `search` maps each setting to "log(LOW, HIGH)", "uniform(LOW, HIGH)" or a list. A trial trains
    `seeds` runs on each of `envs`, and is scored by `rank_by` after each of `rounds` (5), when
    Optuna's `pruner` may end it. Trials that differ only in float settings share one program.
    `normalize` gives each environment's scores that count as 0 and 1, as in `load_results`. The
    winner is then trained on `final_seeds` other seeds, and that is its score.

    With `population`, all trials train together. After each of `rounds` (16) the worst become
    copies of the best with nudged settings, and the winner's settings are schedules.
    """
    base, folder = load_config(config), as_folder(run_dir)
    own = UserObjects(env, None, network, optimizer, critic, dataset)
    if not is_local(folder) or jax.process_count() > 1:
        raise ConfigError("a search uses one host and a local run_dir; give each host its own")
    ranges, population = ranges_of(base, search), checked("population", population, bool)
    trials = checked("trials", trials, int, at_least=1 + population, at_most=_MOST_TRIALS)
    seeds = checked("seeds", seeds, int, at_least=1, at_most=_MOST_SEEDS)
    final_seeds = checked("final_seeds", final_seeds, int, at_least=0, at_most=_MOST_SEEDS)
    episodes = checked("eval_episodes", eval_episodes, int, at_least=1, at_most=MOST_EPISODES)
    fresh = range(base.seed + seeds, base.seed + seeds + final_seeds)
    changed(base, {"seed": fresh.stop - 1})
    criterion = Criterion.of(rank_by)
    base = _for_population(base, ranges) if population else base
    scales = _scales(base, envs, env, normalize, criterion)
    base = base if base.env in scales else changed(base, {"env": next(iter(scales))})
    tried, rounds = range(base.seed, fresh.start), _rounds(base, ranges, rounds, population)
    scoring = Scoring(base, own, scales, tried, rounds, criterion, episodes)
    if not all(map(importlib.util.find_spec, ("optuna", "matplotlib"))):
        raise missing_extra("searching", "tune")
    at_once = trials if population else _at_once(scoring, trials, trials_at_once)
    has_one_program = all(is_traced(base, name, x) for name, x in ranges.items())
    width = min(at_once, _at_once(scoring, _LEAST_GENERATIONS * trials, None))
    trainer = Trainer(scoring, list(ranges), width if has_one_program else 1)
    first = {name: x.values[0] for name, x in ranges.items()}
    is_mapped = all([trainer.program(x).is_mapped for x in scoring.configs(first)])
    at_once = at_once if population or trials_at_once or (is_mapped and has_one_program) else 1
    at_once = trainer.room_for(at_once, ranges, may_lower=not (population or trials_at_once))

    with hold(folder, MARKER, "search"), compilation_cached():
        about = _about(scoring, ranges, trials if population else 0)
        is_named = isinstance(config, str | os.PathLike) and Path(config) == folder / BASE
        claim(folder, base, about | ({} if is_named else {"your code": fingerprints(base, own)}))
        from jaxrl.experiments.searches.studies import Population, Sampled  # which import Optuna

        kind = Population if population else Sampled
        study = kind(folder, scoring, ranges, trainer, trials, at_once, is_quiet=not progress)
        records = outputs.best_first(study.run(sampler, pruner), criterion)
        outputs.write_trials(folder, records)
        if records[0].state != "complete":
            raise ConfigError(
                f"no trial has a score ({folder / 'trials.csv'} says why); move the ranges away "
                "from where training diverges, or train for long enough to finish an episode"
            )
        label = "normalised score" if set(scoring.ranges.values()) != {(0, 1)} else criterion.metric
        outputs.draw_trials(folder / "trials.png", records, ranges, plain(label))
        winner = changed(base, records[0].settings)
        write_whole(folder / "best.toml", to_toml(winner).encode())
        score, final = _score_again(folder, scoring, winner, records[0].number, fresh, progress)
    return Search(winner, records[0].settings, score, final, records)


def _about(scoring: Scoring, ranges: dict[str, Range], population: int) -> dict[str, Any]:
    """All that a resumed search must keep, beside its config."""
    return {
        "search": {name: str(x) for name, x in ranges.items()},
        "population": population,
        "envs": scoring.ranges,
        "seeds": len(scoring.seeds),
        "rounds": scoring.rounds,
        "rank_by": str(scoring.criterion),
        "eval_episodes": scoring.episodes,
        "own": scoring.own.names,
    }


def _for_population(base: RunConfig, ranges: dict[str, Range]) -> RunConfig:
    """A schedule for the step size turns annealing off, so the trials go without it too."""
    for name, tried in ranges.items():
        if not (is_traced(base, name, tried) and settings_of(type(base))[name].takes_schedule):
            raise ConfigError(
                f"search has {name}, but a population changes its settings during a run; search "
                "only numbers for float settings that can follow a schedule"
            )
        if not np.isfinite(tried.values).all():
            raise ConfigError(f"search has inf for {name}, which a schedule cannot hold; drop it")
    if isinstance(base, EpisodeConfig):
        raise ConfigError(
            f"a population needs updates of equal length, and {base.algorithm} plays whole "
            "episodes; leave population out"
        )
    return changed(base, {"anneal_learning_rate": False}) if "learning_rate" in ranges else base


def _scales(
    base: RunConfig, envs: Any, own_env: Any, normalize: Any, criterion: Criterion
) -> Ranges:
    names = checked("envs", [base.env] if envs is None else envs, tuple, items=(str, ...))
    if not names or (envs is not None and own_env is not None):
        raise ConfigError("envs must name at least one environment, and replaces env; pass one")
    if normalize is not None or len(names) == 1:
        return given_ranges("none" if normalize is None else normalize, names)
    if not (published := published_ranges(names, criterion.metric)):
        raise ConfigError(
            "envs have scores on different scales, and the largest would decide the search; give "
            "normalize the two scores that count as 0 and 1 in each (--normalize ENV=LOW,HIGH), or "
            "'none' if they share a scale"
        )
    return published


def _rounds(base: RunConfig, ranges: dict[str, Range], rounds: Any, population: bool) -> int:
    largest = {n: max(ranges[n].values) for n in ranges.keys() & {"num_envs", "rollout_length"}}
    updates = changed(base, largest).num_updates
    if rounds is None:
        return min(16 if population else 5, updates)
    if checked("rounds", rounds, int, at_least=1, at_most=_MOST_ROUNDS) > updates:
        raise ConfigError(f"rounds is {rounds}, but a run has {updates} updates; lower it")
    return int(rounds)


def _at_once(scoring: Scoring, trials: int, given: Any) -> int:
    """As many as keep the devices busy."""
    if given is not None:
        return min(checked("trials_at_once", given, int, at_least=1), trials)
    most = -(-trials // _LEAST_GENERATIONS)
    runs = runs_at_once(most * len(scoring.seeds)) * jax.local_device_count()
    return max(1, min(most, runs // len(scoring.seeds)))


def _score_again(
    folder: Path, scoring: Scoring, winner: RunConfig, number: int, seeds: range, progress: bool
) -> tuple[Interval | None, Sweep | None]:
    if not seeds:
        return None, None
    envs = list(scoring.ranges)
    final = sweep(
        winner._inheriting(),
        folder / f"trial-{number}",
        seeds=seeds,
        vary={"env": envs} if envs != [winner.env] else None,
        rank_by=str(scoring.criterion),
        progress=progress,
        **scoring.own._asdict(),
    )
    scores = {(x.settings.get("env", winner.env), x.seed): x.score for x in final.members}
    by_seed = scoring.combined([scores[env, seed] for env in envs for seed in seeds])
    if not np.isfinite(by_seed).all():  # The mean of the survivors would flatter it.
        return Interval(np.nan, np.nan, np.nan), final
    return Interval(*map(float, mean_over_runs(by_seed))), final
