"""Training trials a round at a time, as few programs that are each compiled once."""

import dataclasses
import itertools
import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.tracing import floats_among, program_of
from jaxrl.core.criteria import Criterion
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.records import UserObjects
from jaxrl.core.text import size
from jaxrl.experiments.results.scales import Ranges
from jaxrl.experiments.searches.ranges import Range
from jaxrl.experiments.sweeps.grid import changed
from jaxrl.runs.callbacks import check_logged
from jaxrl.training.driver import Driver
from jaxrl.training.groups import Group, MappedGroup, Seated, can_be_mapped, most_mapped
from jaxrl.training.memory import bytes_of, memory_per_device
from jaxrl.training.setup import prepare

_COPIES = 4  # of a state in a round: the last round's, a new one, and a chunk's first and last


@dataclasses.dataclass(eq=False)
class Trial:
    """One choice of settings, with a run for each environment and seed."""

    number: int
    settings: dict[str, Any]
    scores: list[float] = dataclasses.field(default_factory=list)  # after each round so far
    states: list[Seated] = dataclasses.field(default_factory=list)  # of the runs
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
class _TrialRun:
    config: RunConfig
    start: Seated | None  # None before its first round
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
        """How many of `trials` to train at once, since the devices hold all of their states."""
        sizes = ranges.keys() & {"buffer_size", "num_envs"}
        largest = {n: max(x.values) if n in sizes else x.values[0] for n, x in ranges.items()}
        each = sum(bytes_of(self.program(x).runner.like) for x in self._scoring.configs(largest))
        room = memory_per_device(count := jax.local_device_count()) * count
        most = room // (_COPIES * each)
        if most < (1 if may_lower else trials):
            raise ConfigError(
                f"{trials} trials at once need about {size(_COPIES * each * trials)} of memory for "
                f"their states and any replay buffers, but there is {size(room)}; lower "
                "trials_at_once (in a population, trials), seeds, buffer_size or num_envs"
            )
        return min(trials, most)

    def advance(self, trials: list[Trial]) -> None:
        """Train each for its next round, and score it."""
        runs, by_program = {}, defaultdict(list)
        for trial in trials:
            pairs = itertools.zip_longest(self._scoring.configs(trial.settings), trial.states)
            runs[trial] = [_TrialRun(config, state, len(trial.scores)) for config, state in pairs]
            for run in runs[trial]:
                by_program[self.program(run.config)].append(run)
        for program, own in by_program.items():
            program.advance(own)
        for trial, own in runs.items():
            trial.states = [x.start for x in own if x.start]
            trial.has_diverged = any(x.has_diverged for x in own)
            trial.scores.append(float(self._scoring.combined([x.score for x in own]).mean()))
            trial.past.append(trial.settings)


class _Program:
    """For runs that differ only in seeds and float settings. They share it, or take it in turn."""

    def __init__(
        self, scoring: Scoring, config: RunConfig, searched: list[str], width: int
    ) -> None:
        self._scoring, self._floats = scoring, floats_among(config, searched)
        # With one log interval, the rows of a run are of its latest round.
        self.runner = prepare(changed(config, {"num_logs": 1}), scoring.own, varied=searched)
        check_logged(scoring.criterion, self.runner)
        self.is_mapped, self._size = can_be_mapped(self.runner), 1
        if self.is_mapped:
            self._size = min(width * len(scoring.seeds), most_mapped(self.runner))

    def advance(self, runs: list[_TrialRun]) -> None:
        """Runs may be in different rounds, and the last is longer, so some need a second turn."""
        is_new = True
        while runs:
            batches = (
                runs[first : first + self._size] for first in range(0, len(runs), self._size)
            )
            runs, is_new = [run for some in batches for run in self._turn(some, is_new)], False

    def _turn(self, runs: list[_TrialRun], is_new: bool) -> list[_TrialRun]:
        """Advance all until one ends its round, and score those. It returns the others."""
        group = Group(self.runner, runs[0].config, self._floats)
        if self.is_mapped:
            configs = dict(enumerate(run.config for run in runs))
            group = MappedGroup(self.runner, configs, self._floats, self._size)
        driver = Driver(group, self.runner.clock)
        now = driver.start(group.init([run.start for run in runs]), is_logged=is_new)
        positions = group.each(jax.device_get((now.state.updates, now.state.steps)))
        left = [
            self._end_of_round(run) - int(self.runner.clock.step(int(updates), counted))
            for run, (updates, counted) in zip(runs, positions, strict=True)
        ]
        for now in driver.until(now, now.step + min(left)):  # noqa: B020
            if now.failure and not isinstance(now.failure, DivergedError):
                raise now.failure
            for index in [0] if now.failure else now.diverged:
                runs[index].has_diverged = True
        criterion, rows = self._scoring.criterion, now.rows
        if criterion.is_evaluated and not all(run.has_diverged for run in runs):
            rows = group.scores(now.state, self._scoring.episodes)
        for run, seat, row in zip(runs, group.seats, rows, strict=True):
            run.start = Seated(now.state, seat)
            run.score = math.nan if run.has_diverged else row[criterion.metric]
        pairs = zip(runs, left, strict=True)
        return [run for run, steps in pairs if steps > min(left) and not run.has_diverged]

    def _end_of_round(self, run: _TrialRun) -> int:
        scoring, config = self._scoring, run.config
        if self.runner.clock.is_steady:
            return scoring.updates_after(config, run.round + 1) * config.steps_per_update
        return max(min(config.total_steps, config.last_step) * (run.round + 1) // scoring.rounds, 1)
