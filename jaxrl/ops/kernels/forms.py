"""Choosing among the forms of a kernel, which agree up to rounding."""

import os
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxrl.core.config.settings import checked

SWITCH = "JAXRL_KERNELS"

_CHOICES = ("auto", "accelerator", "plain")

# `with forced("plain"):` holds for this thread. JAX keeps its traces apart by this value.
forced = jax.make_user_context(
    checked(SWITCH, os.environ.get(SWITCH, "").lower() or "auto", str, choices=_CHOICES)
)

Form = Callable[..., Any]


def is_for_cpu() -> bool:
    """For choices that cannot wait for lowering. It follows the devices that JAX would run on."""
    return forced.value != "accelerator" and jax.default_backend() == "cpu"


def by_platform(
    plain: Form, *arrays: Any, cpu: Form | None = None, accelerator: Form | None = None
) -> Any:
    """`plain(*arrays)`, or a faster form for the platform that the program is lowered for."""
    if forced.value == "plain":
        return plain(*arrays)
    if forced.value == "accelerator":
        return (accelerator or plain)(*arrays)
    return lax.platform_dependent(*arrays, cpu=cpu or plain, default=accelerator or plain)
