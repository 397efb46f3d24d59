"""Finding the registered suite that a name or a user's object belongs to."""

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from jaxrl.core.errors import missing_extra
from jaxrl.core.registry import LIBRARIES, SUITES


class Suite(NamedTuple):
    make: Callable[..., Any]
    on_host: bool
    names: Callable[[], Iterable[str]] | None = None


def suite_named(prefix: str) -> Suite | None:
    SUITES.check(prefix)
    return SUITES.added.get(prefix) or (_shipped(prefix) if prefix in LIBRARIES else None)


def suite_of(env: Any) -> Suite | None:
    """The one whose library `env`'s class comes from."""
    if hasattr(env, "metadata"):  # It is in a wrapper that makes it a Gymnasium environment.
        return None
    libraries = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    return next((_shipped(prefix) for prefix, x in LIBRARIES.items() if x in libraries), None)


def _shipped(prefix: str) -> Suite:
    if importlib.util.find_spec(LIBRARIES[prefix]) is None:
        raise missing_extra(f"env prefix {prefix!r}", prefix)
    with jax.core.eval_context():  # A suite makes arrays as it loads, perhaps in a user's `jit`.
        module = importlib.import_module(f"jaxrl.suites.{prefix}")
    return Suite(module.make, False, module.names)
