"""Keeping MJX's arrays on this host.

Unless it is given a device, MJX puts models and data on the first one of the whole job, which only
the first host can reach. Brax and Playground give it none.
"""

from typing import Any

import jax
from mujoco.mjx._src import io

from jaxrl.extend import ConfigError

_resolve = io._resolve_impl_and_device


def _resolve_locally(impl: Any, device: Any = None) -> tuple[Any, Any]:
    impl, chosen = _resolve(impl, device)
    return impl, chosen.client.local_devices()[0] if device is None else chosen


io._resolve_impl_and_device = _resolve_locally


def check_local(env: Any, suite: str) -> None:
    """Refuse an environment that was built on another host's device, before this module loaded."""
    arrays = (x for x in jax.tree.leaves(list(vars(env).values())) if isinstance(x, jax.Array))
    if not all(isinstance(x, jax.core.Tracer) or x.is_fully_addressable for x in arrays):
        raise ConfigError(
            f"MJX put its model on the first host's device; import jaxrl.suites.{suite} before you "
            "build it, or name it in the setting env"
        )
