"""`fit`: the same training as `train`, in chunks, with progress, logs and checkpoints."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.config import BaseConfig
from jaxrl.core.config_files import ConfigSource
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.records import Parts, Result
from jaxrl.envs import make_env
from jaxrl.runners.compiled import CompiledRunner, RunState
from jaxrl.runners.summary import count_dtype, log_ends
from jaxrl.runs import checkpoints
from jaxrl.runs.configs import load_config
from jaxrl.runs.folder import Record, as_folder, claim
from jaxrl.runs.logs import Logs, Row, row_of, to_columns, to_rows
from jaxrl.runs.progress import Progress

CHUNK_SECONDS = 0.5
CHECKPOINT_SECONDS = 300.0


def fit(
    config: BaseConfig | ConfigSource,
    run_dir: str | os.PathLike[str],
    *,
    env: Any = None,
    network: Any = None,
    optimizer: Any = None,
    axis_name: str | None = None,
    progress: bool = True,
) -> Result:
    """Train as `make_train(config)(jax.random.key(config.seed))` does, into a run folder.

    It checkpoints every five minutes, on Ctrl-C and at the end. Call it again to resume. A
    non-finite loss raises `DivergedError`.
    """
    if axis_name is not None:
        raise ConfigError(
            "axis_name needs a pmap, and fit cannot be mapped; set num_devices instead"
        )
    settings, folder = load_config(config), as_folder(run_dir)
    adapted = make_env(settings.env if env is None else env, settings.env_options)
    runner = CompiledRunner(settings, adapted, Parts(adapted.spec, network, optimizer))
    given = {"env": env, "network": network, "optimizer": optimizer}
    own = tuple(name for name, value in given.items() if value is not None)

    with claim(folder, settings, Record(adapted.spec, own)):
        state, rows = _resume(runner, folder)
        step, total = (
            n * settings.steps_per_update for n in (int(state.updates), settings.num_updates)
        )
        logs = Logs(folder, _columns(state), rows, step)
        with contextlib.closing(logs):
            if step < total:
                title = f"{settings.algorithm} {settings.env if env is None else 'on your env'}"
                with contextlib.closing(Progress(title, step, total, visible=progress)) as bar:
                    state = _train(runner, state, folder, logs, bar)

    metrics = {
        name: jnp.asarray(x.astype(count_dtype(settings)) if x.dtype == np.int64 else x)
        for name, x in to_columns(logs.rows).items()
    }
    return Result(runner.algorithm.policy(state.learner.params), state, metrics)


def _columns(state: RunState) -> list[str]:
    return ["step", "episodes", *state.summary.means.names]


def _resume(runner: CompiledRunner, folder: Path) -> tuple[RunState, list[Row]]:
    """The state and rows of the latest checkpoint, or of a new run."""
    key, arrays = jax.random.key(runner.config.seed), checkpoints.load_latest(folder)
    if arrays is None:
        return jax.jit(runner.init)(key), []
    state = checkpoints.unflatten(arrays, jax.eval_shape(runner.init, key), "state")
    columns = {name.removeprefix("metrics."): x for name, x in arrays.items()}
    return runner.place(state), to_rows(columns, _columns(state))


def _train(
    runner: CompiledRunner, state: RunState, folder: Path, logs: Logs, bar: Progress
) -> RunState:
    per_update, ends = runner.config.steps_per_update, log_ends(runner.config)
    advance = (
        jax.jit(runner.advance, donate_argnums=0).lower(state, np.int32(1), np.True_).compile()
    )
    bar.start_clock()
    done, chunk, saved_at = int(state.updates), 1, time.monotonic()
    shown_return = math.nan
    with _deferred_interrupt() as interrupted:
        while done < ends[-1]:
            interval, started = len(logs.rows), time.monotonic()
            count = min(chunk, int(ends[interval]) - done)
            is_new = done == (ends[interval - 1] if interval else 0)
            state = advance(state, np.int32(count), np.bool_(is_new))
            summary, diverged_at = jax.device_get((state.summary, state.diverged_at))
            if diverged_at:
                raise DivergedError(int(diverged_at) * per_update)
            done, now = done + count, time.monotonic()
            # Chunks end at any update without changing the result, so size them by the clock.
            chunk = max(1, min(4 * chunk, int(count * CHUNK_SECONDS / max(now - started, 1e-6))))

            row = row_of(done * per_update, summary)
            if done == ends[interval]:
                logs.add(row)
            shown_return = row["episode_return"] if row["episodes"] else shown_return
            bar.update(done * per_update, shown_return)
            stopping = interrupted.is_set()
            if stopping or done == ends[-1] or now - saved_at >= CHECKPOINT_SECONDS:
                _save(folder, done * per_update, state, logs.rows)
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt
    return state


def _save(folder: Path, step: int, state: RunState, rows: list[Row]) -> None:
    # A finite loss can have a non-finite gradient, which the next loss would only show too late.
    weights = jax.tree.leaves(state.learner.params)
    if not all(np.isfinite(x).all() for x in jax.device_get(weights)):
        raise DivergedError(step)
    arrays = checkpoints.flatten(state, "state") | checkpoints.flatten(to_columns(rows), "metrics")
    checkpoints.save(folder, step, arrays)


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into a flag, so that it lands between chunks. A second acts at once."""
    interrupted = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield interrupted
        return

    def on_interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
