"""Training trials a round at a time, as few programs that are each compiled once."""

import dataclasses
import itertools
import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from jaxrl.core.config import RunConfig
from jaxrl.core.criteria import Criterion
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.machine import usable_memory
from jaxrl.core.records import UserObjects, is_key
from jaxrl.core.text import size
from jaxrl.plots.scales import Ranges
from jaxrl.runners.base import RunState, report
from jaxrl.runners.devices import map_runs
from jaxrl.runners.mapped import MappedRunner, can_be_mapped
from jaxrl.runners.memory import bytes_of
from jaxrl.runners.setup import prepare
from jaxrl.runners.training import build_train
from jaxrl.runs import evaluation
from jaxrl.runs.watching import check_logged
from jaxrl.searches.ranges import Range
from jaxrl.sweeps.grid import changed
from jaxrl.sweeps.sweeping import floats_among, program_of

_COPIES = 4  # of a state in a round: the host's, the program's argument and result, and the next


@dataclasses.dataclass(eq=False)
class Trial:
    """One choice of settings, with a run for each environment and seed."""

    number: int
    settings: dict[str, Any]
    scores: list[float] = dataclasses.field(default_factory=list)  # after each round so far
    states: list[Any] = dataclasses.field(default_factory=list)  # of the runs, on the host
    past: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # the rounds' settings
    has_diverged: bool = False


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How each trial is trained and scored."""

    config: RunConfig
    own: UserObjects
    ranges: Ranges  # by environment
    seeds: range
    rounds: int
    criterion: Criterion
    episodes: int

    def configs(self, settings: dict[str, Any]) -> list[RunConfig]:
        pairs = itertools.product(self.ranges, self.seeds)
        return [changed(self.config, settings | {"env": env, "seed": seed}) for env, seed in pairs]

    def combined(self, scores: Any) -> np.ndarray:
        """From a score for each environment and seed, each seed's mean of the normalised ones."""
        low, high = np.array(list(self.ranges.values())).T[..., None]
        return ((np.reshape(scores, (len(low), -1)) - low) / (high - low)).mean(0)

    def updates_after(self, config: RunConfig, rounds: int) -> int:
        """The last round takes the remainder, so that all others are equally long."""
        return (
            rounds * (config.num_updates // self.rounds)
            if rounds < self.rounds
            else config.num_updates
        )


@dataclasses.dataclass
class _Run:
    config: RunConfig
    state: Any  # None before its first round
    round: int
    score: float = math.nan
    has_diverged: bool = False


class Trainer:
    """`searched` are the settings that differ among trials, and `width` the trials of a program."""

    def __init__(self, scoring: Scoring, searched: list[str], width: int) -> None:
        self._scoring, self._searched, self._width = scoring, searched, width
        self._programs: dict[Any, _Program] = {}

    def program(self, config: RunConfig) -> "_Program":
        if (key := program_of(config, self._searched)) not in self._programs:
            self._programs[key] = _Program(self._scoring, config, self._searched, self._width)
        return self._programs[key]

    def room_for(self, trials: int, ranges: dict[str, Range], *, may_lower: bool) -> int:
        """How many of `trials` to train at once, given that the host holds all of their states."""
        sizes = ranges.keys() & {"buffer_size", "num_envs"}
        largest = {n: max(x.values) if n in sizes else x.values[0] for n, x in ranges.items()}
        each = sum(bytes_of(self.program(x).like) for x in self._scoring.configs(largest))
        most = usable_memory() // (_COPIES * each)
        if most < (1 if may_lower else trials):
            raise ConfigError(
                f"{trials} trials at once need about {size(_COPIES * each * trials)} of memory for "
                f"their states and any replay buffers, but there is {size(usable_memory())}; lower "
                "trials_at_once (in a population, trials), seeds, buffer_size or num_envs"
            )
        return min(trials, most)

    def advance(self, trials: list[Trial]) -> None:
        """Train each for its next round, and score it."""
        runs, by_program = {}, defaultdict(list)
        for trial in trials:
            pairs = itertools.zip_longest(self._scoring.configs(trial.settings), trial.states)
            runs[trial] = [_Run(config, state, len(trial.scores)) for config, state in pairs]
            for run in runs[trial]:
                by_program[self.program(run.config)].append(run)
        for program, own in by_program.items():
            program.advance(own)
        for trial, own in runs.items():
            trial.states, trial.has_diverged = (
                [x.state for x in own],
                any(x.has_diverged for x in own),
            )
            trial.scores.append(float(self._scoring.combined([x.score for x in own]).mean()))
            trial.past.append(trial.settings)


class _Program:
    """For runs that differ only in seeds and float settings."""

    def __init__(
        self, scoring: Scoring, config: RunConfig, searched: list[str], width: int
    ) -> None:
        self._scoring, self._floats = scoring, floats_among(config, searched)
        self._runner = runner = prepare(config, scoring.own, varied=searched)
        check_logged(scoring.criterion, runner)
        self.is_mapped = can_be_mapped(runner, [config])
        if self.is_mapped:
            self._mapped = MappedRunner(runner, self._floats)
            self._size = min(width * len(scoring.seeds), self._mapped.most_at_once())
            self._evaluate, self.like = map_runs(self._evaluated), self._mapped.like
        else:
            self.like = jax.eval_shape(runner.init, jax.random.key(0))
            self._train = build_train(runner, scoring.own)

    def advance(self, runs: list[_Run]) -> None:
        if not self.is_mapped:
            for run in runs:
                self._advance_alone(run)
            return
        for some in self._batches([run for run in runs if run.state is None]):
            batch = self._seated(some)
            self._keep(some, batch, batch.first_state([]))
        ends = [self._scoring.updates_after(run.config, run.round + 1) for run in runs]
        is_new = True
        # Runs may be in different rounds, but a program takes one number of updates for all.
        while left := {
            i: n for i, end in enumerate(ends) if (n := end - runs[i].state.updates) > 0
        }:
            for some in self._batches([runs[i] for i in left]):
                batch = self._seated(some)
                state = batch.first_state([run.state for run in some])
                self._keep(some, batch, batch.advance_all(state, min(left.values()), is_new))
            is_new = False
        for some in self._batches(runs):
            self._score(some)

    def _batches(self, runs: list[_Run]) -> list[list[_Run]]:
        return [runs[first : first + self._size] for first in range(0, len(runs), self._size)]

    def _seated(self, runs: list[_Run]) -> MappedRunner:
        return self._mapped.seated(self._size, dict(enumerate(run.config for run in runs)))

    def _keep(self, runs: list[_Run], batch: MappedRunner, state: RunState) -> None:
        for run, own in zip(runs, batch.each(_on_host(state)), strict=True):
            run.state, run.has_diverged = own, bool(own.diverged_at)

    def _evaluated(self, params: Any, seed: Any) -> Any:
        scoring, runner = self._scoring, self._runner
        played = (runner.envs.train, evaluation.scoring_key(seed), scoring.episodes)
        scores = evaluation.play(runner.policy(params), *played, scoring.config.log_info)
        return evaluation.means_of(scores)[scoring.criterion.metric]

    def _score(self, runs: list[_Run]) -> None:
        criterion, padded = self._scoring.criterion, (runs * self._size)[: self._size]
        if criterion.is_evaluated:
            params = jax.tree.map(lambda *x: np.stack(x), *(x.state.learner.params for x in padded))
            scores = np.asarray(
                self._evaluate(params, np.array([x.config.seed for x in padded], np.uint32))
            )
        else:
            scores = np.array([report(*run.state.logged)[criterion.metric] for run in runs])
        for run, score in zip(runs, scores, strict=False):
            run.score = math.nan if run.has_diverged else float(score)

    def _advance_alone(self, run: _Run) -> None:
        """On the host, with whole episodes or on several devices, a round is a call of `train`."""
        config, scoring = run.config, self._scoring
        end = min(config.total_steps, config.last_step)
        until_step = max(end * (run.round + 1) // scoring.rounds, 1)
        if self._runner.clock.is_steady:
            until_step = scoring.updates_after(config, run.round + 1) * config.steps_per_update
        floats = {name: getattr(config, name) for name in self._floats}
        # One long episode can have passed the end of this round too.
        if run.state is None or self._runner.position(run.state)[1] < until_step:
            part = {"state": run.state, "until_step": until_step}
            try:
                _, state, metrics = self._train(jax.random.key(config.seed), **part, **floats)
            except DivergedError:
                run.has_diverged = True
                return
            run.state, run.has_diverged = _on_host(state), bool(state.diverged_at)
        else:
            metrics = report(*run.state.logged)
        if run.has_diverged:
            return
        if scoring.criterion.is_evaluated:
            run.score = float(self._evaluated(run.state.learner.params, config.seed))
        elif np.isfinite(values := np.asarray(metrics[scoring.criterion.metric])).any():
            run.score = float(np.nanmean(values))


def _on_host(state: RunState) -> RunState:
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), state)
