"""Functional reinforcement learning on JAX.

Names load on first use, so importing jaxrl is instant and leaves JAX alone.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl import a2c, impala, networks, ops, ppo
    from jaxrl.core.errors import ConfigError, DivergedError
    from jaxrl.core.records import Result
    from jaxrl.networks.policy import Policy
    from jaxrl.runners.devices import map_runs
    from jaxrl.runs.configs import load_config
    from jaxrl.runs.evaluation import Scores, evaluate
    from jaxrl.runs.fitting import fit
    from jaxrl.runs.loading import load_policy
    from jaxrl.runs.tuning import tune_cpu

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "DivergedError",
    "Policy",
    "Result",
    "Scores",
    "a2c",
    "evaluate",
    "fit",
    "impala",
    "load_config",
    "load_policy",
    "map_runs",
    "networks",
    "ops",
    "ppo",
    "tune_cpu",
]

_HOMES = {
    "ConfigError": "core.errors",
    "DivergedError": "core.errors",
    "Policy": "networks.policy",
    "Result": "core.records",
    "Scores": "runs.evaluation",
    "evaluate": "runs.evaluation",
    "fit": "runs.fitting",
    "load_config": "runs.configs",
    "load_policy": "runs.loading",
    "map_runs": "runners.devices",
    "tune_cpu": "runs.tuning",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxrl.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"jaxrl.{name}")
    raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
