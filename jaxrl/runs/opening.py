"""Opening run folders for a job, and restoring the state that it starts from."""

import contextlib
import dataclasses
from pathlib import Path

from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import DivergedError
from jaxrl.core.records import Row
from jaxrl.core.trees import copied
from jaxrl.networks.policy import Policy
from jaxrl.runs import buffers
from jaxrl.runs.inheriting import Start, inheritance
from jaxrl.runs.loading import restore_state
from jaxrl.runs.options import Options
from jaxrl.runs.process.cluster import Hosts
from jaxrl.runs.store import checkpoints
from jaxrl.runs.store.arrays import Arrays
from jaxrl.runs.store.folder import RunInfo
from jaxrl.runs.store.logs import History
from jaxrl.runs.store.writer import RunWriter
from jaxrl.training.groups import Group, Seated
from jaxrl.training.runners.base import Runner, RunState, with_learned


@dataclasses.dataclass(eq=False)
class OpenRun:
    """A run whose folder a job holds: what it starts from, and how it has gone."""

    writer: RunWriter
    start: Arrays  # a checkpoint, what another run has learned, or nothing
    history: History = dataclasses.field(init=False)
    row: Row = dataclasses.field(init=False)  # the log interval so far
    saved_step: int = 0
    failure: DivergedError | None = None
    stopped_with: Policy | None = None  # by a callback

    @property
    def first_update(self) -> int:
        return int(self.start.get("state.updates", 0))


def open_run(
    stack: contextlib.ExitStack,
    folder: Path,
    config: RunConfig,
    info: RunInfo,
    runner: Runner,
    options: Options,
    hosts: Hosts,
    source: Start | None = None,
) -> OpenRun:
    """`stack` holds the folder, which only the first host must see. `source` is `init_from`."""
    writer, start = RunWriter(folder, config, options.keep_checkpoints, options.criterion), {}

    def read() -> None:
        learned = {}
        if source is not None and not checkpoints.saved_steps(folder):
            learned = inheritance(source, runner)
        start.update(writer.hold(info) or learned)

    stack.enter_context(writer)
    hosts.on_first(read)
    return OpenRun(writer, hosts.share(start))


def restored(group: Group, runs: list[OpenRun], hosts: Hosts) -> RunState:
    runner = group.runner
    state = group.init(
        [Seated(restore_state(x.start, runner.like)) if x.first_update else None for x in runs]
    )
    if (learned := runs[0].start) and not runs[0].first_update:
        # Each gets a copy, since one buffer cannot be donated twice.
        state = runner.place(with_learned(state, learned))
        state = copied(state._replace(stored=None))._replace(stored=state.stored)
    writers = [run.writer for run in runs]
    return state._replace(stored=buffers.refilled(group, state.stored, writers, hosts))
