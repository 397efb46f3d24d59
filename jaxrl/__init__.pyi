from . import (
    a2c,
    amigo,
    bc,
    crossq,
    dqn,
    extend,
    feeds,
    impala,
    iql,
    networks,
    ops,
    ppo,
    pqn,
    reinforce,
    sac,
    td3,
    td3_bc,
)
from .amigo.plotting import plot_goals
from .core.config.loading import load_config
from .core.errors import ConfigError, DivergedError
from .core.records import Result
from .experiments.plots.plotting import plot
from .experiments.plots.tables import table
from .experiments.results.gathering import Results, load_results
from .experiments.results.statistics import (
    Interval,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)
from .experiments.results.stored import StoredRun
from .experiments.searches.outputs import Search
from .experiments.searches.searching import tune
from .experiments.sweeps.outputs import Member, Sweep
from .experiments.sweeps.sweeping import sweep
from .experiments.videos.recording import Recording, record
from .networks.joint import JointPolicy
from .networks.policy import Policy
from .runs.callbacks import RunView
from .runs.exports.exporting import export
from .runs.fitting import fit
from .runs.loading import load_policy
from .runs.process.cpu import tune_cpu
from .training.data.collecting import collect
from .training.evaluation import JointScores, Scores, ScoresWithInfo, evaluate
from .training.matches import Match, compete
from .training.runners.devices import map_runs

__version__: str
__all__ = [
    "a2c", "ppo", "impala", "amigo", "reinforce", "pqn", "dqn", "sac", "td3", "crossq",
    "bc", "iql", "td3_bc",
    "extend", "feeds", "networks", "ops",
    "load_config", "fit", "Result", "RunView", "map_runs", "tune_cpu",
    "sweep", "Sweep", "Member", "tune", "Search",
    "Policy", "load_policy", "evaluate", "Scores", "ScoresWithInfo",
    "JointPolicy", "JointScores", "compete", "Match",
    "export", "collect", "record", "Recording",
    "plot", "plot_goals", "table", "load_results", "Results", "StoredRun",
    "interquartile_mean", "performance_profile", "probability_of_improvement", "Interval",
    "ConfigError", "DivergedError",
]  # fmt: skip
