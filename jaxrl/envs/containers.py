"""The dicts and tuples of an environment's spaces. Imports no JAX."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.core.errors import ConfigError


def plain_keys(keys: Iterable[Any]) -> dict[Any, Any]:
    """From keys that JAX can sort and a run folder can store, to `keys`, in sorted order.

    Whole numbers stay as they are, if all are. Anything else becomes text.
    """
    keys = list(keys)
    kind = int if all(type(key) is int for key in keys) else str
    plain = {kind(key): key for key in keys}
    if len(plain) < len(keys):
        raise ConfigError(f"env has the keys {keys}, of which two read alike; rename one")
    return dict(sorted(plain.items()))


def kinds_of(seen: Mapping[Any, Any], done: Mapping[Any, Any]) -> list[list[Any]]:
    """The agents that have the same spaces, from each one's observation and action space."""
    if not seen or seen.keys() != done.keys():
        raise ConfigError(
            f"env has observation spaces for {list(seen)} and action spaces for {list(done)}; "
            "give both for each agent"
        )
    plain_keys(seen)
    kinds: list[list[Any]] = []
    for agent in seen:
        alike = [x for x in kinds if (seen[x[0]], done[x[0]]) == (seen[agent], done[agent])]
        alike[0].append(agent) if alike else kinds.append([agent])
    return kinds
