"""Looking into run folders, and stepping into a run."""

import csv
import itertools
import os
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl
from jaxrl.runs.store import logs


def read_csv(folder, name="metrics.csv"):
    with (folder / name).open() as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, np.float32(rows).T, strict=False))


def logged_losses(folder):
    """Steps and losses, as TensorBoard itself reads them."""
    return [(x.step, x.value) for x in EventAccumulator(str(folder)).Reload().Scalars("loss")]


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def after_rows(monkeypatch, count, action):
    """Call `action` once `count` more rows have been logged."""
    add, calls = logs.Logs.add, itertools.count(1)

    def hooked(self, row):
        add(self, row)
        if next(calls) == count:
            monkeypatch.setattr(logs.Logs, "add", add)
            action()

    monkeypatch.setattr(logs.Logs, "add", hooked)


def interrupted(config, folder, monkeypatch, rows=5, **own):
    after_rows(monkeypatch, rows, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jaxrl.fit(config, folder, **own)
