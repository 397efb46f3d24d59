"""Checking envpool's options, since it aborts the process on many wrong ones."""

import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from jaxrl.core.config.run import MAX_INT32
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, unknown

_RESERVED = {
    "num_envs": "set num_envs",
    "batch_size": "set policy_lag = 1 to step during learning",
    "seed": "set seed",
    "env_seed": "set seed",
    "max_num_players": "use a game for one player",
    "gym_reset_return_info": "leave it out",
    "zero_discount_on_life_loss": "use episodic_life",
}

# Options that are safe within these limits, and those of them that may be any boolean.
_LIMITS: dict[str, tuple[float, float]] = {
    "max_episode_steps": (1, MAX_INT32 - 1),
    "num_threads": (0, 1024),
    "stack_num": (1, 64),
    "frame_skip": (1, 1000),
    "noop_max": (1, 10_000),
    "img_height": (1, 1024),
    "img_width": (1, 1024),
    "repeat_action_probability": (0, 1),
    "num_levels": (0, MAX_INT32),
    "start_level": (0, MAX_INT32),
}
_SWITCHES = {
    "episodic_life",
    "reward_clip",
    "gray_scale",
    "use_fire_reset",
    "full_action_space",
    "channel_first",
}
_KNOWN_FAMILIES = {"atari", "procgen", "classic_control", "mujoco.gym"}

_TRIAL = """
import json, sys
sys.path[:], family, name, options = json.loads(sys.argv[1])
import envpool, numpy
if family == "procgen":
    from jaxrl.envs.envpool.importing import load_procgen
    load_procgen()
pool = envpool.make(name, "gymnasium", num_envs=1, **options)
pool.reset()
for _ in range(20):
    pool.step(numpy.array([pool.action_space.sample()]))
"""


def checked_options(
    name: str, family: str, defaults: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """`options` as envpool takes them. Any that is not known to be safe is tried elsewhere."""
    result = {}
    for option, value in options.items():
        label = f"env_options.{option}"
        if option in _RESERVED:
            raise ConfigError(f"{label} is jaxrl's to choose; {_RESERVED[option]}")
        if option not in defaults:
            raise unknown("env_options entry", option, sorted(defaults.keys() - _RESERVED.keys()))
        kind = type(defaults[option])
        limits = dict(zip(("at_least", "at_most"), _LIMITS.get(option, ()), strict=False))
        is_plain = kind in (bool, int, float, str)
        result[option] = checked(label, value, kind, **limits) if is_plain else value
    if family == "procgen":
        _check_procgen(name, result)
    if family not in _KNOWN_FAMILIES or result.keys() - _LIMITS.keys() - _SWITCHES:
        _try_in_subprocess(name, family, result)
    return result


def _check_procgen(name: str, options: Mapping[str, Any]) -> None:
    count, start = options.get("num_levels", 0), options.get("start_level", 0)
    for option in options.keys() & {"distribution_mode", "env_name", "max_episode_steps"}:
        raise ConfigError(
            f"env_options.{option} follows from a Procgen env's name; leave it out, and name the "
            "game and mode as in envpool:StarpilotHard-v0"
        )
    if "Exploration" in name and (count or start):
        raise ConfigError(
            f"{name} plays one fixed level; leave out env_options num_levels and start_level"
        )
    if start and not count:
        raise ConfigError(
            "env_options.start_level has no effect on unlimited levels; set num_levels as well"
        )
    if start + count > MAX_INT32:
        raise ConfigError(f"env_options start_level + num_levels is over {MAX_INT32}; lower one")


def _try_in_subprocess(name: str, family: str, options: Mapping[str, Any]) -> None:
    try:
        job = json.dumps([list(map(str, sys.path)), family, name, options])
        done = subprocess.run(
            [sys.executable, "-c", _TRIAL, job], capture_output=True, errors="replace", timeout=120
        )
    except (TypeError, subprocess.TimeoutExpired) as error:
        cause = "it hung" if isinstance(error, subprocess.TimeoutExpired) else str(error)
    else:
        if done.returncode == 0:
            return
        lines = [line for line in (done.stdout + done.stderr).splitlines() if line.strip()]
        cause = lines[-1].strip()[:200] if lines else f"exit code {done.returncode}"
    raise ConfigError(
        f"envpool failed on a trial of {name} with env_options {dict(options)} ({cause}); change "
        "them, or use another env"
    )
