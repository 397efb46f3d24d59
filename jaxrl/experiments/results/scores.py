"""A run's score: the evaluation of its last policy, or a training metric over its last tenth."""

import math
from collections.abc import Iterable

from jaxrl.core.criteria import evaluation_names, logged_score
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.exits import say
from jaxrl.core.records import UserObjects
from jaxrl.core.text import plain
from jaxrl.experiments.results.metric_files import column_name
from jaxrl.experiments.results.stored import StoredRun
from jaxrl.runs.store.checkpoints import saved_steps
from jaxrl.runs.store.outcomes import read_evaluations, write_evaluation

SAME_LENGTH = 0.95  # Algorithms round `total_steps` to updates of different sizes.
BY_TRAINING = "--metric episode_return"

_TEST = "test/"


def is_evaluated(metric: str) -> bool:
    return column_name(metric).removeprefix(_TEST).startswith("eval/")


def can_score(run: StoredRun, metric: str) -> bool:
    return run.has(metric) or column_name(metric) in map(column_name, evaluated_names(run))


def evaluated_names(run: StoredRun) -> list[str]:
    names = evaluation_names(run.settings["log_info"])
    return names + [_TEST + name for name in names if run.settings["test_env"]]


def check_finished(run: StoredRun, fix: str) -> None:
    if not run.is_finished:
        raise ConfigError(
            f"{_name(run)} has only {run.length:,} of its {run.settings['total_steps']:,} steps, "
            "so it is still training, was stopped or has diverged; finish it, leave it out, or "
            f"{fix}"
        )


class Scorer:
    """It plays a policy only if the run's folder has no evaluation of it, and keeps that there."""

    def __init__(self, runs: Iterable[StoredRun], own: UserObjects) -> None:
        self._runs, self._own = list(runs), own
        self._known: dict[tuple[StoredRun, str], float] = {}

    def __call__(self, run: StoredRun, metric: str) -> float:
        """NaN for a run that has diverged, or has no finite value at its end."""
        if (key := (run, column_name(metric))) not in self._known:
            self._known[key] = self._score(*key)
        return self._known[key]

    def _score(self, run: StoredRun, metric: str) -> float:
        if run.diverged_at is not None:
            return math.nan
        check_finished(run, until_fix(run.length, metric))
        if run.has("score") and metric == column_name(run.ranked_by):
            return float(run.curves["score"][1][-1])
        if not is_evaluated(metric):
            return logged_score(*run.curve(metric), run.length)
        if not can_score(run, metric):
            raise unknown("metric", metric, evaluated_names(run))

        stored = read_evaluations(run.run_dir).items()
        known = {step: x for step, means in stored for x in _named(means, metric)}
        known |= {int(step): x for step, x in zip(*run.curve(metric), strict=True)}
        first = SAME_LENGTH * run.length if run.cut_at else run.length
        steps = [*known, *saved_steps(run.run_dir)]
        if not (near := [x for x in steps if first <= x <= (run.cut_at or math.inf)]):
            raise ConfigError(
                f"{_name(run)} has no checkpoint or evaluation at step {run.length:,} to be scored "
                f"by; train with --eval-every-steps, or compare training returns ({BY_TRAINING})"
            )
        if (step := max(near)) in known:
            return float(known[step])
        return self._play(run, step, metric)

    def _play(self, run: StoredRun, step: int, metric: str) -> float:
        from jaxrl.runs.rescoring import score_checkpoint  # which is slow to import

        split = _TEST * metric.startswith(_TEST)
        if split and "test_env" in run.own:
            raise ConfigError(
                f"{_name(run)} has your own test_env, which a folder cannot hold; compare its "
                "returns during training (--metric test/episode_return)"
            )
        for part in sorted(run.own.keys() & {"env", "network"}):
            self._check_own(run, part)
        say(f"scoring {_name(run)}")
        # Giving a run's own env name again is how a user trusts the module that it imports.
        env = self._own.env
        is_wanted = "env" in run.own or (isinstance(env, str) and env == run.settings["env"])
        network = self._own.network if "network" in run.own else None
        own = UserObjects(env=env if is_wanted else None, network=network)
        means = score_checkpoint(run.run_dir, step, split, own)
        write_evaluation(run.run_dir, step, means)
        return _named(means, metric)[0]

    def _check_own(self, run: StoredRun, part: str) -> None:
        kinds = {x.env if part == "env" else x.settings[part] for x in self._runs if part in x.own}
        if getattr(self._own, part) is None or len(kinds) > 1:
            raise ConfigError(
                f"{_name(run)} trained with your own {part}, which a folder cannot hold; score it "
                f"once with jaxrl.table({_name(run)!r}, {part}=...), or compare training returns "
                f"({BY_TRAINING})"
            )


def until_fix(step: int, metric: str) -> str:
    """Few runs have a checkpoint to evaluate at a step that is chosen afterwards."""
    what = f"their training with {BY_TRAINING}" if is_evaluated(metric) else "them with"
    return f"compare {what} --until-step {step}"


def _named(means: dict[str, float], metric: str) -> list[float]:
    return [x for name, x in means.items() if column_name(name) == metric]


def _name(run: StoredRun) -> str:
    return plain(str(run.run_dir))
