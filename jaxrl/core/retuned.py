"""What tuning has changed in presets and defaults, so that a run stored before it still resumes."""

from collections.abc import Mapping
from typing import Any

from jaxrl.core.config import RunConfig

# For an algorithm's defaults, or a preset: each setting's earlier value and its present one.
_CHANGES: dict[str, dict[str, tuple[Any, Any]]] = {
    "a2c": {"optimizer": ("adam", "rmsprop")},
    "a2c/pendulum": {
        "total_steps": (1_000_000, 2_000_000),
        "num_envs": (8, 16),
        "rollout_length": (16, 8),
        "gamma": (0.95, 0.93),
        "gae_lambda": (0.9, 0.6),
        "entropy_coef": (0.001, 0.0015),
    },
    "a2c/breakout": {"learning_rate": (3e-3, 2e-3), "entropy_coef": (0.01, 0.1)},
    "ppo/breakout": {"entropy_coef": (0.01, 0.05), "gae_lambda": (0.95, 0.8)},
    "ppo/asterix": {
        "rollout_length": (128, 32),
        "num_epochs": (4, 2),
        "num_minibatches": (8, 4),
        "gae_lambda": (0.95, 0.7),
    },
}
ADDED_SINCE = "log_info"  # A stored config that lacks this setting is from before the changes.


def earlier_values(config: RunConfig, source: str) -> dict[str, Any]:
    """For each setting of `config` with the value that tuning gave it in an algorithm or preset."""
    changes = _CHANGES.get(source, {}).items()
    return {name: old for name, (old, new) in changes if getattr(config, name) == new}


def kept_values(config: RunConfig, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The earlier values that a stored config was trained with. It does not name its preset."""
    if ADDED_SINCE in stored:
        return {}
    sources = [x for x in _CHANGES if x.partition("/")[0] == config.algorithm]
    earlier = (pair for source in sources for pair in earlier_values(config, source).items())
    return {name: old for name, old in earlier if stored.get(name) == old}
