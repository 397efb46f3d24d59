"""`fit`: the same training as `train`, in chunks, with progress, logs and checkpoints."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxrl.core.config.files import RECORD, ConfigSource
from jaxrl.core.config.loading import load_config, to_toml
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import checked
from jaxrl.core.criteria import Criterion
from jaxrl.core.errors import ConfigError
from jaxrl.core.fingerprints import fingerprints
from jaxrl.core.records import Result, UserObjects, to_columns
from jaxrl.runs.callbacks import check_logged, checked_callback, checked_movable, guarded
from jaxrl.runs.inheriting import Start
from jaxrl.runs.job import Job
from jaxrl.runs.opening import open_run
from jaxrl.runs.options import Cadence, Options
from jaxrl.runs.process.cluster import Hosts, naming_the_lost
from jaxrl.runs.process.signals import StopRequest
from jaxrl.runs.store.folder import RunInfo, read_info, stored_config
from jaxrl.runs.store.outcomes import Outcome, write_outcome
from jaxrl.runs.store.paths import as_folder
from jaxrl.runs.store.resuming import has_progress, note_edits, refuse_edited
from jaxrl.training.caching import compilation_cached
from jaxrl.training.floats import checked_floats
from jaxrl.training.groups import Group
from jaxrl.training.setup import prepare


def fit(
    config: RunConfig | ConfigSource,
    run_dir: str | os.PathLike[str],
    *,
    env: Any = None,
    test_env: Any = None,
    network: Any = None,
    optimizer: Any = None,
    critic: Any = None,
    dataset: Any = None,
    axis_name: str | None = None,
    progress: bool = True,
    init_from: Any = None,
    init_checkpoint: str | int = "latest",
    init_parts: Sequence[str] = (),
    checkpoint_every_steps: int | None = None,
    checkpoint_every_minutes: float = 5.0,
    checkpoint_every_episodes: int | None = None,
    keep_checkpoints: int = 2,
    eval_every_steps: int | None = None,
    eval_episodes: int = 100,
    rank_by: str | None = None,
    callback: Any = None,
    movable: Sequence[str] = (),
) -> Result:
    """Train as `make_train(config)(jax.random.key(config.seed))` does, into a run folder.

    It checkpoints as often as asked, at the end, and on a signal or an error, and keeps the latest
    `keep_checkpoints` and the best. Call it again to resume, or with a larger `total_steps` to
    extend the run. With `run_dir` as its `config`, a run goes on with the settings that it stored.
    Your own objects, and what `init_from` takes over, are as in `make_train`. It ends early at
    `config.stop_at_return`, and a non-finite loss raises `DivergedError`. After
    `jax.distributed.initialize`, call it on every host.

    With `eval_every_steps` it scores the policy on `eval_episodes`, and that picks the best
    checkpoint, unless `rank_by` names another metric (after `min:` if less is better).
    `callback(row)` gets each new row of metrics, and each evaluation, as a dict of numbers.
    `callback(row, run)` also gets a `RunView`, which has the policy and can stop the run, or set
    the float settings and "env_options.NAME" that are `movable`. It may be a list of callbacks.
    """
    if axis_name is not None:
        raise ConfigError(
            "axis_name needs a pmap, and fit cannot be mapped; set num_devices instead"
        )
    folder = as_folder(run_dir)
    is_stored = config == run_dir and (folder / RECORD).exists()
    settings = stored_config(folder) if is_stored else load_config(config)
    source = Start.of(init_from, init_checkpoint, init_parts)
    cadence = Cadence(
        checkpoint_every_steps,
        checkpoint_every_minutes,
        eval_every_steps,
        eval_episodes,
        checkpoint_every_episodes,
    ).checked()
    callback = checked_callback(callback)
    criterion = None if rank_by is None else Criterion.of(rank_by)
    if criterion and criterion.is_evaluated and not cadence.eval_every_steps:
        raise ConfigError(f"rank_by is {rank_by!r}, which needs evaluations; set eval_every_steps")
    keep = checked("keep_checkpoints", keep_checkpoints, int, at_least=1)
    own = UserObjects(env, test_env, network, optimizer, critic, dataset)
    hosts, runner = Hosts(settings.num_devices), None
    with StopRequest() as stop, compilation_cached(), contextlib.ExitStack() as stack:
        stack.enter_context(naming_the_lost())
        with stop.rescuing(lambda: None), stop.abandoning(hosts.count == 1):
            inherits = hosts.on_first(lambda: source is not None or _has_inherited(folder))
            runner = hosts.on_each(lambda: prepare(settings, own, starts_trained=inherits))
        if runner is None or (stop.number and hosts.count == 1):
            stop.leave(stop.number)
        for wanted in filter(None, [criterion, Criterion() if eval_every_steps else None]):
            check_logged(wanted, runner)
        movable = tuple(checked_movable(movable, runner))
        hosts.agree(f"{to_toml(settings)}{cadence}{movable}")
        start, taken = source.names if source else (None, "")
        code = fingerprints(settings, own)
        info = RunInfo(runner.envs.train.spec, own.names, start, fingerprints=code, init_with=taken)
        options = Options(
            cadence, guarded(callback, runner, own), criterion, progress, keep, movable
        )
        run = open_run(stack, folder, settings, info, runner, options, hosts, source)
        group, changed = (
            Group(runner, settings, movable),
            hosts.on_first(lambda: run.writer.changed),
        )
        group.floats |= checked_floats(runner, changed)
        job = Job(group, [run], hosts, options)
        if not (job.now.is_over and is_stored):
            hosts.on_first(lambda: (refuse_edited if job.now.is_over else note_edits)(folder, info))
        title = f"{settings.algorithm} {settings.env if env is None else 'on your env'}"
        job.run(stop, title)
        if hosts.is_first and not job.live:  # Mark it, or it would look like a killed run.
            write_outcome(folder, {}, Outcome(diverged_at=getattr(run.failure, "step", None)))
        if run.failure is not None:
            raise run.failure
        if number := max(hosts.exchange(stop.number)):
            stop.leave(number)

    metrics = jax.device_put(to_columns(run.history.rows, runner.clock.dtype))
    return Result(job.policies()[0], job.now.state, metrics)


def _has_inherited(folder: Path) -> bool:
    with contextlib.suppress(ConfigError, OSError):  # `open_run` reports a damaged folder.
        return has_progress(folder) and read_info(folder).init_from is not None
    return False
