"""What tuning has changed in presets and defaults, so that a run stored before it still resumes."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.core.config import RunConfig

# For a config's algorithm and env, or any env: each setting's earlier value and its present one.
_CHANGES: dict[tuple[str, str | None], dict[str, tuple[Any, Any]]] = {
    ("a2c", None): {"optimizer": ("adam", "rmsprop")},
    ("a2c", "Pendulum-v1"): {
        "total_steps": (1_000_000, 2_000_000),
        "num_envs": (8, 16),
        "rollout_length": (16, 8),
        "gamma": (0.95, 0.93),
        "gae_lambda": (0.9, 0.6),
        "entropy_coef": (0.001, 0.0015),
    },
}
ADDED_SINCE = "log_info"  # A stored config that lacks this setting is from before the changes.


def earlier_values(config: RunConfig) -> dict[str, Any]:
    """For each setting of `config` that has the value which tuning gave it."""
    return {name: old for name, (old, new) in _changes(config) if getattr(config, name) == new}


def kept_values(config: RunConfig, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the earlier values that a stored config was trained with."""
    earlier = {} if ADDED_SINCE in stored else earlier_values(config)
    return {name: old for name, old in earlier.items() if stored.get(name) == old}


def _changes(config: RunConfig) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for env in (None, config.env):
        yield from _CHANGES.get((config.algorithm, env), {}).items()
