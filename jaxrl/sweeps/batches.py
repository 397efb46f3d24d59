"""Members that differ only in seeds and float settings, trained a batch at a time.

A program rounds differently for another number of runs, so each member's seat in its batch is
stored. A resumed sweep then ends as an unbroken one does.
"""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.core.config import RunConfig
from jaxrl.core.criteria import Criterion
from jaxrl.core.errors import DivergedError
from jaxrl.networks.policy import Policy
from jaxrl.process.cluster import Hosts
from jaxrl.process.signals import StopRequest
from jaxrl.runners.mapped import MappedRunner
from jaxrl.runs.job import Cadence, Job, Run
from jaxrl.runs.loading import restore_state
from jaxrl.runs.watching import Callback
from jaxrl.store.arrays import Arrays
from jaxrl.store.checkpoints import saved_steps
from jaxrl.store.folder import RunInfo
from jaxrl.store.journal import Journal
from jaxrl.store.logs import to_columns
from jaxrl.store.paths import write_whole

_MOST_PER_BATCH = 128  # Each holds its folder's lock, which takes a file descriptor.


class Options(NamedTuple):
    """How every member of a sweep is watched."""

    cadence: Cadence
    callback: Callback | None
    criterion: Criterion | None  # of the best checkpoint
    progress: bool

    def for_fit(self) -> dict[str, Any]:
        others = {"callback": self.callback, "progress": self.progress}
        return self.cadence._asdict() | others | {"rank_by": self.criterion and str(self.criterion)}


def train_together(
    runner: MappedRunner,
    members: dict[Path, RunConfig],
    info: RunInfo,
    finish: Callable[[Path, Policy | DivergedError, Arrays], None],
    title: str,
    options: Options,
) -> None:
    batches = seated(list(members), min(_MOST_PER_BATCH, runner.most_at_once()))
    for number, seats in enumerate(batches, 1):
        with contextlib.ExitStack() as stack:
            # A job that was killed while saving leaves some members a checkpoint ahead.
            by_update: dict[int, dict[Path, Run]] = defaultdict(dict)
            for folder in seats:
                journal = stack.enter_context(
                    Journal(folder, members[folder], 2, options.criterion)
                )
                run = Run(journal, journal.hold(info))
                by_update[int(run.checkpoint.get("state.updates", 0))][folder] = run
            label, size = f"{title}, batch {number} of {len(batches)}", seats[folder].size
            for runs in by_update.values():
                batch = runner.seated(size, {seats[x].number: members[x] for x in runs})
                found = [x.checkpoint for x in runs.values() if x.checkpoint]
                state = batch.first_state([restore_state(x, batch.like) for x in found])
                with StopRequest() as stop:
                    job = Job(
                        batch,
                        state,
                        list(runs.values()),
                        Hosts(1),
                        options.cadence,
                        options.callback,
                    )
                    job.run(stop, label, shows_progress=options.progress)
                    for (member, run), policy in zip(runs.items(), job.policies(), strict=True):
                        if run.failure or run.stopped_with or job.is_over:
                            finish(member, run.failure or policy, to_columns(run.history.rows))


class Seat(NamedTuple):
    batch: str  # the name of its first member
    size: int
    number: int


def read_seats(folder: Path) -> dict[str, Seat]:
    try:
        stored = json.loads((folder / "seats.json").read_bytes()).items()
        return {name: Seat(str(batch), int(size), int(n)) for name, (batch, size, n) in stored}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def seated(members: list[Path], most: int) -> list[dict[Path, Seat]]:
    """Batches of at most `most`. The last has the size of the others, so as to share a program."""
    folder = members[0].parent
    seats, by_step = read_seats(folder), defaultdict(list)
    for member in members:
        if member.name not in seats or seats[member.name].size > most:
            by_step[max(saved_steps(member), default=0)].append(member.name)
    for names in by_step.values():
        size = math.ceil(len(names) / math.ceil(len(names) / most))
        seats |= {x: Seat(names[i - i % size], size, i % size) for i, x in enumerate(names)}
    if by_step:
        write_whole(folder / "seats.json", json.dumps(seats).encode())
    batches: dict[tuple[str, int], dict[Path, Seat]] = defaultdict(dict)
    for member in members:
        batches[seats[member.name][:2]][member] = seats[member.name]
    return list(batches.values())
