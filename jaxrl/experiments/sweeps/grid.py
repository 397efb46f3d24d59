"""The members of a sweep: every combination of seeds and settings, each with a folder name."""

import dataclasses
import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl.core.config.loading import config_class, load_config
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import Role, checked, settings_of, with_role
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.text import assignments

MOST_MEMBERS = 4096
_LONGEST_NAME = 120


class Point(NamedTuple):
    name: str
    config: RunConfig
    settings: dict[str, Any]  # the varied ones, without the seed


class Base(NamedTuple):
    """A config to vary. Another algorithm takes over its task and its `typed` settings."""

    config: RunConfig
    typed: frozenset[str] = frozenset()
    name: str = ""  # if there are several


def bases_of(sources: Any) -> list[Base]:
    if isinstance(sources, Base):
        return [sources]
    if not isinstance(sources, list | tuple):
        return [Base(load_config(sources), frozenset(_typed(sources)))]
    if not sources:
        raise ConfigError("config is an empty list; give a preset, a config or a list of them")
    bases = []
    for index, source in enumerate(sources):
        (base,) = bases_of(source)
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else base.name
        bases.append(base._replace(name=name or f"{index}-{base.config.algorithm}"))
    return bases


def _typed(source: Any) -> Iterable[str]:
    """The settings that were given for this sweep. A file's were chosen for its own algorithm."""
    if not isinstance(source, RunConfig):
        return source if isinstance(source, Mapping) else ()
    return source._typed


def expand(sources: Any, seeds: Any, vary: Any, variants: Any = None) -> list[Point]:
    """A setting that some algorithms lack is varied for the others."""
    bases, points, used = bases_of(sources), dict[str, Point](), set[str]()
    choices = _choices(vary, variants)
    is_count = not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) == 0
    offsets = listed("seed", range(checked("seeds", seeds, int, at_least=1)) if is_count else seeds)
    _check_size([bases, choices, offsets])
    for base, chosen, seed in itertools.product(bases, choices, offsets):
        config = _for_algorithm(base, chosen.get("algorithm", base.config.algorithm))
        known = settings_of(type(config))
        own = {n: x for n, x in chosen.items() if n.partition(".")[0] in known}
        own = {name: checked_value(config, name, x) for name, x in own.items()}
        seed = known["seed"].check(config.seed + seed if is_count else seed)
        shown = {"preset": base.name} if base.name else {}
        shown |= {"algorithm": config.algorithm} if "algorithm" in chosen else {}
        name = _folder_name(shown | own, seed)
        if name in points and own.keys() == chosen.keys() - {"algorithm"}:
            raise ConfigError("seeds or a setting in vary has the same value twice; list each once")
        points[name] = Point(name, changed(config, own | {"seed": seed}), shown | own)
        used |= own.keys()
    for name in sorted(set().union(*choices) - used - {"algorithm"}):
        raise unknown(f"{config.algorithm} setting", name, known)
    return list(points.values())


def checked_value(config: RunConfig, name: str, value: Any) -> Any:
    """For a setting, or an entry of one such as "env_options.gravity"."""
    known, (field, dot, _) = settings_of(type(config)), name.partition(".")
    if field not in known or (dot and known[field].kind is not Mapping):
        raise unknown(f"{config.algorithm} setting", name, known)
    if dot:
        return value.tolist() if hasattr(value, "tolist") else value
    return known[name].check(value)


def changed(config: RunConfig, chosen: Mapping[str, Any]) -> RunConfig:
    changes = {name: x for name, x in chosen.items() if "." not in name}
    for name in sorted(chosen.keys() - changes.keys()):
        table, _, option = name.partition(".")
        changes[table] = {**changes.get(table, getattr(config, table)), option: chosen[name]}
    return dataclasses.replace(config, **changes)


def listed(name: str, values: Any) -> list[Any]:
    if hasattr(values, "tolist"):
        # str gives float32's 0.001, where tolist would give 0.0010000000474974513.
        is_float = values.ndim == 1 and values.dtype.kind == "f"
        values = [float(str(x)) for x in values.__array__()] if is_float else values.tolist()
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not (found := list(itertools.islice(values, MOST_MEMBERS + 1)) if is_list else []):
        raise ConfigError(f"{name} is varied over {values!r}, but needs a list of values")
    return found


def _choices(vary: Any, variants: Any) -> list[dict[str, Any]]:
    """Each variant with each combination of `vary`."""
    vary = checked("vary", {} if vary is None else vary, Mapping)
    if variants is not None and not (isinstance(variants, list | tuple) and variants):
        raise ConfigError(f"variants is {variants!r:.80}, but must be a list of dicts of settings")
    variants = [checked("each of variants", x, Mapping) for x in variants or [{}]]
    if "seed" in (named := set[str]().union(*variants)) | vary.keys():
        raise ConfigError("vary has seed; give those as seeds instead")
    for name in sorted(named & vary.keys()):
        raise ConfigError(f"{name} is in both vary and variants; keep it in one")
    axes = [[{name: x} for x in listed(name, values)] for name, values in vary.items()]
    _check_size([variants, *axes])
    combinations = itertools.product(variants, *axes)
    return [{name: x for part in parts for name, x in part.items()} for parts in combinations]


def _check_size(axes: Sequence[Sequence[Any]]) -> None:
    if math.prod(map(len, axes)) > MOST_MEMBERS:
        raise ConfigError(
            f"seeds x vary makes a sweep of over {MOST_MEMBERS:,} members; use fewer seeds or "
            "values, or split it into several sweeps"
        )


def _for_algorithm(base: Base, algorithm: Any) -> RunConfig:
    if algorithm == base.config.algorithm:
        return base.config
    other = config_class(algorithm)
    shared = settings_of(type(base.config)).keys() & settings_of(other)
    taken = shared & (with_role(other, Role.TASK) | base.typed)
    return other(**{name: getattr(base.config, name) for name in taken})


def _folder_name(settings: dict[str, Any], seed: int) -> str:
    text = ",".join(assignments(dict(sorted(settings.items())) | {"seed": seed}))
    # Lower case, because some file systems do not tell the two apart.
    name = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:_LONGEST_NAME]
    return name if name == text else f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
