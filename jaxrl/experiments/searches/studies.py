"""The two ways to search. Optuna samples, prunes and keeps the record, and we train."""

import abc
import dataclasses
import math
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from jaxrl.core.config.schedules import Schedule
from jaxrl.core.errors import ConfigError
from jaxrl.core.exits import say
from jaxrl.core.text import assignments
from jaxrl.experiments.searches import folder, unfinished
from jaxrl.experiments.searches.outputs import Record
from jaxrl.experiments.searches.ranges import Range
from jaxrl.experiments.searches.samplers import fitted
from jaxrl.experiments.searches.trials import Scoring, Trainer, Trial

SECONDS_PER_SAVE = 30.0
_REPLACED_SHARE = 0.25


@dataclasses.dataclass
class Study(abc.ABC):
    run_dir: Path
    scoring: Scoring
    ranges: dict[str, Range]
    trainer: Trainer
    count: int  # of trials in all
    at_once: int
    is_quiet: bool

    def run(self, sampler: Any, pruner: Any) -> list[Record]:
        """Every trial, once all have ended."""
        for name, given in (("Sampler", sampler), ("Pruner", pruner)):
            kinds = getattr(optuna, f"{name.lower()}s")
            if not isinstance(given, getattr(kinds, f"Base{name}") | None):
                raise ConfigError(f"{name.lower()} is {given!r}; pass one of {kinds.__name__}")
        sampler = fitted(sampler, self.scoring.config, self.ranges)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            return self._run(sampler, pruner)
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _run(self, sampler: Any, pruner: Any) -> list[Record]:
        way: Any = "maximize" if self.scoring.criterion.sign > 0 else "minimize"
        with folder.reading_journal(self.run_dir):
            options = {"storage": folder.open_storage(optuna, self.run_dir), "study_name": "jaxrl"}
            begun = optuna.create_study(direction=way, load_if_exists=True, **options).trials
            for frozen in (x for x in begun if x.state != TrialState.RUNNING):
                self._record(frozen)  # so that a lost line shows now, and not after the search
        # With the same seed, a resumed search would draw its first settings again.
        sampler = sampler or self._sampler((self.scoring.config.seed + len(begun)) % 2**32)
        # Early on, few trials have learned anything, and their order is luck.
        first_judged = math.ceil(self.scoring.rounds / 3)
        pruner = pruner or optuna.pruners.MedianPruner(n_warmup_steps=first_judged)
        self._study = optuna.load_study(sampler=sampler, pruner=pruner, **options)
        self._handles: dict[int, optuna.Trial] = {}
        live, saved_at = self._resumed(begun), time.monotonic()
        while live := live + self._asked(self.at_once - len(live)):
            self.trainer.advance(live)
            live = self._judged(live)
            if time.monotonic() - saved_at >= SECONDS_PER_SAVE:
                unfinished.save(self.run_dir, live)
                saved_at = time.monotonic()
        unfinished.forget(self.run_dir)
        return [self._record(x) for x in self._study.trials]

    @abc.abstractmethod
    def _sampler(self, seed: int) -> Any: ...

    @abc.abstractmethod
    def _judged(self, trials: list[Trial]) -> list[Trial]:
        """Those that go on after this round."""

    def _asked(self, most: int) -> list[Trial]:
        count = min(most, self.count - len(self._study.get_trials(deepcopy=False)))
        return [self._begun(self._study.ask()) for _ in range(count)]

    def _begun(self, handle: optuna.Trial) -> Trial:
        """A trial that has its settings already is given the same again."""
        self._handles[handle.number] = handle
        return Trial(handle.number, {n: x.suggest(handle, n) for n, x in self.ranges.items()})

    def _resumed(self, begun: list[Any]) -> list[Trial]:
        saved, arrays = unfinished.load(self.run_dir)
        trials = []
        for frozen in (x for x in begun if x.state == TrialState.RUNNING):
            trial = self._begun(optuna.Trial(self._study, frozen._trial_id))
            if old := saved.get(trial.number):
                floats = {n: x for n, x in old.settings.items() if type(trial.settings[n]) is float}
                old.settings = trial.settings | floats
                configs = self.scoring.configs(old.settings)
                like = [self.trainer.program(config).runner.like for config in configs]
                trial = unfinished.with_states(old, arrays, like, vars(configs[0]))
            trials.append(trial)
        return trials

    def _report(self, trial: Trial) -> None:
        """A metric has no value until an episode ends, which is no reason to prune."""
        if trial.has_diverged or math.isfinite(trial.scores[-1]):
            with warnings.catch_warnings(action="ignore"):  # that a resumed trial repeats a round
                self._handles[trial.number].report(trial.scores[-1], len(trial.scores))

    def _end(self, trial: Trial, state: str) -> None:
        handle, score = self._handles.pop(trial.number), trial.scores[-1]
        state = "diverged" if trial.has_diverged else state if math.isfinite(score) else "unscored"
        handle.set_user_attr("state", state)
        try:
            self._study.tell(
                handle, *([score] if state == "complete" else [None, TrialState.PRUNED])
            )
        except RuntimeError as error:  # It is how a sampler says that its grid is used up.
            if "Study.stop" not in str(error):
                raise
            self.count = 0
        shown = " ".join(assignments({n: _short(x) for n, x in trial.settings.items()}))
        self._say(
            f"trial {trial.number}  {state} in round {len(trial.scores)}  {score:.5g}  {shown}"
        )

    def _record(self, frozen: Any) -> Record:
        settings = {name: x.value_of(frozen.params[name]) for name, x in self.ranges.items()}
        texts = frozen.user_attrs.get("schedules", {})
        settings |= {name: Schedule(name, text) for name, text in texts.items()}
        rounds, score = max(frozen.intermediate_values.items(), default=(0, math.nan))
        average = float(np.mean([*frozen.intermediate_values.values()] or [math.nan]))
        return Record(frozen.number, frozen.user_attrs["state"], settings, score, rounds, average)

    def _say(self, line: str) -> None:
        if not self.is_quiet:
            say(line)


class Sampled(Study):
    """A trial that ends, or is pruned, gives its place to a new one."""

    def _sampler(self, seed: int) -> Any:
        with warnings.catch_warnings(action="ignore"):  # that these options are experimental
            return optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)

    def _judged(self, trials: list[Trial]) -> list[Trial]:
        for trial in trials:
            self._report(trial)
            if trial.has_diverged or len(trial.scores) == self.scoring.rounds:
                self._end(trial, "complete")
        for trial in (x for x in trials if x.number in self._handles):
            if math.isfinite(trial.scores[-1]) and self._handles[trial.number].should_prune():
                self._end(trial, "pruned")
        return [trial for trial in trials if trial.number in self._handles]


class Population(Study):
    """Population-based training (Jaderberg et al., 2017).

    After each round, the worst quarter become copies of the best quarter with nudged settings.
    """

    def _sampler(self, seed: int) -> Any:
        return optuna.samplers.RandomSampler(seed)

    def _resumed(self, begun: list[Any]) -> list[Trial]:
        """All go back to the same round, or to the start."""
        trials = super()._resumed(begun)
        if len({len(trial.scores) for trial in trials}) > 1:
            return [self._begun(self._handles[trial.number]) for trial in trials]
        return trials

    def _judged(self, trials: list[Trial]) -> list[Trial]:
        done, merit = len(trials[0].scores), self.scoring.criterion.merit
        ranked = sorted(trials, key=lambda x: (x.has_diverged, -merit(x.scores[-1])))
        for trial in trials:
            self._report(trial)
        if done == self.scoring.rounds or ranked[0].has_diverged:
            for trial in trials:
                self._handles[trial.number].set_user_attr("schedules", self._schedules(trial))
                self._end(trial, "complete")
            return []
        self._say(f"round {done} of {self.scoring.rounds}  best {ranked[0].scores[-1]:.5g}")
        rng = np.random.default_rng([self.scoring.config.seed, done])
        count = max(1, int(_REPLACED_SHARE * len(trials)))
        leaders = [trial for trial in ranked[:count] if not trial.has_diverged]
        for trial in (
            x for i, x in enumerate(ranked) if x.has_diverged or i >= len(ranked) - count
        ):
            leader = leaders[rng.integers(len(leaders))]
            trial.states, trial.has_diverged = leader.states, False
            trial.scores, trial.past = list(leader.scores), list(leader.past)
            trial.settings = {
                name: self.ranges[name].nudged(value, int(rng.choice([-1, 1])))
                for name, value in leader.settings.items()
            }
        return trials

    def _schedules(self, trial: Trial) -> dict[str, str]:
        """Each change is placed half an update early, where rounding cannot move it."""
        config, texts = self.scoring.config, {}
        for name in self.ranges:
            points = [repr(trial.past[0][name])]
            for done, (old, new) in enumerate(zip(trial.past, trial.past[1:], strict=False), 1):
                if new[name] != old[name]:
                    share = (self.scoring.updates_after(config, done) - 0.5) / config.num_updates
                    points.append(f"{new[name]!r} at {share:.9g}")
            texts[name] = f"steps({', '.join(points if points[1:] else points * 2)})"
        return texts


def _short(value: Any) -> Any:
    return float(f"{value:.3g}") if type(value) is float else value
