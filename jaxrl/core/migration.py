"""From what any release has stored to today's forms. Every reader goes through these functions.

They are pure, and this is the one place that knows what an earlier format lacked.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.core.errors import ConfigError

FORMAT_VERSION = 2  # of configs, run folders, checkpoints and search folders
SEARCH_NPZ = "unfinished.npz"  # where version 1 of a search kept what is now its checkpoint
VERSION = "format_version"

Fields = dict[str, Any]

# Every config of version 1 had these, if its algorithm has a network, an optimiser and rewards.
_ALWAYS_STORED = """algorithm env env_options timeout_is_terminal total_steps num_envs
rollout_length num_devices num_logs seed network hidden_sizes activation normalize_observations
recurrent recurrent_size optimizer optimizer_eps learning_rate anneal_learning_rate max_grad_norm
gamma normalize_returns shared_network entropy_coef"""

# What a run did while there was no such setting. Add one here when you change its default.
_BEFORE_THE_SETTING = {"normalize_rewards": False}

# What each value of the setting `env_version` stood for. A config without it had the first.
_READINGS: dict[Any, list[str]] = {3: []}
_READINGS[2] = ["score_wrappers", "allow_running_statistics", "raw_action_mask"]
_READINGS[2] += ["no_privileged", "warp_on_gpu", "unscaled_heads"]
_READINGS[1] = [*_READINGS[2], "plain_spaces", "fresh_wrappers", "no_horizons", "no_fire"]

# Names that a user's algorithm could have, and that are now built in.
_LATER_ALGORITHMS = ["pqn", "dqn", "sac", "td3"]
_LATEST_ALGORITHMS = ["crossq", "bc", "iql", "td3_bc"]

# Tasks whose own clocks kept these lengths, whatever the run's `episode_length` was.
_OWN_CLOCKS = {"playground:AlohaHandOver": 250, "playground:PandaPickCubeCartesian": 200}

_EPSILON = 1e-8  # Version 1 added it to a variance each time that it took the root.


def version_of(stored: Mapping[str, Any], what: object) -> int:
    version = stored.get(VERSION, FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise ConfigError(
            f"{what} has format_version {version!r}, but this jaxrl reads up to {FORMAT_VERSION}; "
            "upgrade jaxrl"
        )
    return int(version)


def is_whole(stored: Fields) -> bool:
    """Whether a config lists every setting, as one that jaxrl wrote does."""
    return stored.keys() >= {"num_devices", "num_logs", "timeout_is_terminal", "env_options"}


def config(stored: Fields, what: object) -> tuple[Fields, Fields]:
    """The fields of a config file, and the values of the settings that it is too old to have.

    A file that does not list every setting was typed by someone, and gets today's defaults.
    """
    fields = {name: x for name, x in stored.items() if name != VERSION}
    is_old = version_of(stored, what) < FORMAT_VERSION and is_whole(stored)
    if (number := fields.get("env_version", 1 if is_old else None)) in tuple(_READINGS):
        fields.pop("env_version", None)
        fields.setdefault("env_reading", _READINGS[number])
    if not is_old:
        return fields, {}
    if fields.get("num_atoms") == 1:
        fields.pop("value_range", None)
    options, clock = fields["env_options"], _OWN_CLOCKS.get(fields.get("env", ""))
    if clock and "episode_length" in options:
        fields["env_options"] = options | {"clock_length": clock}
    return fields, _BEFORE_THE_SETTING | {
        "normalize_pixels": fields.get("normalize_observations", False),
        "clip_rewards": fields.get("normalize_returns", False),
    }


def record(stored: Fields, what: object) -> Fields:
    """The content of a `run.json`, and in `renamed` today's names for the user's algorithm."""
    if version_of(stored, what) < FORMAT_VERSION:
        unknown: Fields = {"init_from": None, "built_in": False, "fingerprints": {}}
        stored = unknown | {"settings": _ALWAYS_STORED.split()} | stored
    if isinstance(names := stored.get("settings"), list):
        stored = stored | {"settings": [x for x in names if x != "env_version"]}
    taken = [] if stored.get("built_in", True) else _LATER_ALGORITHMS
    taken = taken + _LATEST_ALGORITHMS * ("init_with" not in stored)  # which came with them
    return {"init_with": ""} | stored | {"renamed": {name: f"own_{name}" for name in taken}}


def arrays(stored: Fields, what: object, settings: Callable[[], Fields]) -> Fields:
    """A checkpoint, or a table of the states of several runs, which have these `settings`."""
    table = {name: x for name, x in stored.items() if name != VERSION}
    if version_of({VERSION: int(stored.get(VERSION, 1))}, what) == FORMAT_VERSION:
        return table
    table["replay.pieces"] = np.array(1)
    for name in _named(table, ".num_samples"):
        if f"{name}.variance" in table:
            table[f"{name}.variance"] = table[f"{name}.variance"] + np.float32(_EPSILON)
    for run in _named(table, ".diverged_at"):
        zero = np.zeros((), np.float32)
        table = {f"{run}.running_return.{x}": zero for x in ("gain", "episodes")} | table
        for summary in (f"{run}.summary", f"{run}.test_summary"):
            if (rows := table.get(f"{summary}.rows")) is not None:
                table |= {f"{summary}.learned": rows, f"{summary}.means.blow_ups:sum:": zero}
        table[f"{run}.blow_ups"] = zero
        std = np.sqrt(table.get(f"{run}.learner.return_statistics.variance", np.float32(1)))
        critics = f"{run}.learner.critics.weights."
        gain = settings().get("reward_scale")  # PQN's, which may be a schedule
        added = {"reward_unit": np.asarray(std / gain if isinstance(gain, float) else std)}
        for name in (name for name in table if name.startswith(critics)):
            added[f"critic.{name.removeprefix(critics)}"] = table[name][0]
        for params in ("learner.params", "lagged_params"):
            table |= {f"{run}.{params}.{name}": x for name, x in added.items()}
    return table


def search_arrays(stored: Fields) -> Fields:
    """The content of a `SEARCH_NPZ`, as a search's checkpoint has it."""
    return stored | {"trials": np.frombuffer(stored["trials"].item().encode(), np.uint8)}


def _named(table: Fields, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in table if name.endswith(suffix)]
