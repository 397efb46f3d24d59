"""Members that differ only in seeds and float settings, trained a batch at a time.

A program rounds differently for another number of runs, so each member's seat in its batch is
stored. A resumed sweep then ends as an unbroken one does.
"""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from jaxrl.core.config.run import RunConfig
from jaxrl.runs.job import Job
from jaxrl.runs.opening import open_run
from jaxrl.runs.options import Options
from jaxrl.runs.process.cluster import Hosts
from jaxrl.runs.store.checkpoints import saved_steps
from jaxrl.runs.store.folder import RunInfo
from jaxrl.runs.store.paths import write_whole
from jaxrl.training.groups import Group, MappedGroup, can_be_mapped, most_mapped
from jaxrl.training.runners.base import Runner

_MOST_PER_BATCH = 128  # Each holds its folder's lock, which takes a file descriptor.


def jobs_for(
    runner: Runner,
    members: dict[Path, RunConfig],
    floats: list[str],
    info: RunInfo,
    options: Options,
) -> Generator[tuple[Job, str], None, None]:
    """Jobs that share out `members`, each with a title. They hold their folders in turn."""
    has_company = len(members) > 1 or any(x.name in read_seats(x.parent) for x in members)
    is_mapped, hosts = has_company and can_be_mapped(runner, members.values()), Hosts(1)
    batches = [{folder: Seat(folder.name, 1, 0)} for folder in members]
    if is_mapped:
        batches = seated(list(members), min(_MOST_PER_BATCH, most_mapped(runner)))
    for number, seats in enumerate(batches, 1):
        with contextlib.ExitStack() as stack:
            # A job that was killed while saving leaves some members a checkpoint ahead.
            by_update = defaultdict(list)
            for folder in seats:
                run = open_run(stack, folder, members[folder], info, runner, options, hosts)
                by_update[run.first_update].append(run)
            for runs in by_update.values():
                group = Group(runner, members[folder], floats)
                if is_mapped:
                    configs = {seats[x.writer.folder].number: x.writer.config for x in runs}
                    group = MappedGroup(runner, configs, floats, seats[folder].size)
                yield Job(group, runs, hosts, options), f"batch {number} of {len(batches)}"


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
