"""Naming what differs among runs, so that a label on an environment is one config's seeds."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import Role, with_role
from jaxrl.core.errors import ConfigError
from jaxrl.core.text import assignments, plain
from jaxrl.experiments.results.stored import StoredRun

_INCIDENTAL = with_role(RunConfig, Role.INCIDENTAL)


def labelled(runs: list[StoredRun]) -> list[StoredRun]:
    """Each run once, under its given label or its algorithm, and the settings that differ there."""
    _name_own_objects(runs)
    starts = {run: run.settings.get("init_from") for run in runs}
    for run, start in starts.items():
        run.group = run.label or plain(run.settings["algorithm"])
        if start:  # Runs that each start from another seed of one sweep are seeds of one curve.
            run.settings["init_from"] = re.sub(r",?seed=\d+$", "", start).rstrip("/")
    sources = {x: os.path.basename(x) for run in runs if (x := run.settings.get("init_from"))}
    names = sources if len(set(sources.values())) == len(sources) else {x: x for x in sources}

    def seed(run: StoredRun) -> Hashable:
        return run.settings["seed"], starts[run]

    for group in _split(runs, lambda run: run.group):
        is_mixed = "algorithm" in _differing(group)
        for kin in _split(group, lambda run: run.settings["algorithm"]):
            shown = _telling_apart(kin, seed)
            for run in kin:
                run.varied = {"algorithm": run.settings["algorithm"]} if is_mixed else {}
                run.varied |= {name: run.settings.get(name, "default") for name in shown}
                if "init_from" in run.varied:
                    run.varied["init_from"] = names.get(run.settings.get("init_from", ""), "none")
                run.label = " ".join([run.group, *assignments(run.varied)])
    for cell in _split(runs, lambda run: (run.label, run.env)):
        if differing := sorted(_differing(cell) - _INCIDENTAL - {"seed"}):
            raise ConfigError(
                f"runs that differ in {plain(differing[0])} would share the label "
                f"{cell[0].label!r}; give their folders different labels"
            )
    return [_one_of(same) for same in _split(runs, lambda run: (run.label, run.env, seed(run)))]


def _telling_apart(runs: list[StoredRun], seed: Callable[[StoredRun], Hashable]) -> list[str]:
    """The settings that differ on any one environment. Incidental ones count if a seed repeats."""
    names = {x for peers in _split(runs, lambda run: run.env) for x in _differing(peers)}
    names -= _INCIDENTAL | {"seed"}
    repeats = _split(runs, lambda x: (x.env, seed(x), *(plain(x.settings.get(n)) for n in names)))
    return sorted(names.union(*map(_differing, repeats)))


def _one_of(same: list[StoredRun]) -> StoredRun:
    """A copy of a run is no further seed."""

    def logs(run: StoredRun) -> dict[str, Any]:
        kept = (name for name in run.curves if not name.startswith("time/") and name != "score")
        return {name: np.array(run.curves[name]).tolist() for name in kept}

    for other in same[1:]:
        if logs(other) != logs(same[0]):
            raise ConfigError(
                f"{plain(str(same[0].run_dir))} and {plain(str(other.run_dir))} have the same "
                "settings and seed, but different logs; leave one out, or give each a label of "
                "its own"
            )
    return same[0]


def _name_own_objects(runs: list[StoredRun]) -> None:
    """By their fingerprints, if there are several. A run without one has only its spaces."""
    for part in {part for run in runs for part in run.own}:
        names: dict[StoredRun, str] = {}
        owners = [run for run in runs if part in run.own]
        for alike in _split(owners, lambda run, part=part: run.spaces * (part == "env")):
            known = {run.own[part] for run in alike} - {""}
            unknown = min(known) if len(known) == 1 else f"{zlib.crc32(alike[0].spaces.encode()):x}"
            names |= {run: run.own[part] or unknown for run in alike}
        is_one = len(set(names.values())) == 1
        for run, name in names.items():
            if part == "env":
                run.env = "your env" if is_one else f"your env {name}"
            else:
                run.settings[part] = "own" if is_one else f"own:{name}"


def _differing(runs: list[StoredRun]) -> set[str]:
    names = set[str]().union(*(run.settings for run in runs))
    return {name for name in names if len({plain(x.settings.get(name)) for x in runs}) > 1}


def _split(runs: Iterable[StoredRun], key: Callable[..., Hashable]) -> list[list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())
