from . import a2c, amigo, dqn, extend, feeds, impala, networks, ops, ppo, pqn, reinforce, sac, td3
from .core.config_text import load_config
from .core.errors import ConfigError, DivergedError
from .core.records import Result
from .networks.policy import Policy
from .plots.goals import plot_goals
from .plots.plotting import plot
from .plots.reports import table
from .plots.results import Results, load_results
from .plots.statistics import (
    Interval,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)
from .plots.stored import StoredRun
from .process.tuning import tune_cpu
from .runners.devices import map_runs
from .runs.evaluation import Scores, ScoresWithInfo, evaluate
from .runs.exporting import export
from .runs.fitting import fit
from .runs.loading import load_policy
from .runs.watching import RunView
from .searches.outputs import Search
from .searches.tuning import tune
from .sweeps.results import Member, Sweep
from .sweeps.sweeping import sweep
from .videos.recording import Recording, record

__version__: str
__all__ = [
    "a2c", "ppo", "impala", "amigo", "reinforce", "pqn", "dqn", "sac", "td3",
    "extend", "feeds", "networks", "ops",
    "load_config", "fit", "Result", "RunView", "map_runs", "tune_cpu",
    "sweep", "Sweep", "Member", "tune", "Search",
    "Policy", "load_policy", "evaluate", "Scores", "ScoresWithInfo",
    "export", "record", "Recording",
    "plot", "plot_goals", "table", "load_results", "Results", "StoredRun",
    "interquartile_mean", "performance_profile", "probability_of_improvement", "Interval",
    "ConfigError", "DivergedError",
]  # fmt: skip
