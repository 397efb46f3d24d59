"""The dicts and tuples of an environment's spaces. Imports no JAX."""

from collections.abc import Iterable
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
