"""envpool's environments: Atari, Procgen, classic control, MuJoCo and others."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError, one_line, unknown
from jaxrl.core.machine import usable_cores
from jaxrl.core.readings import Reading
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import ACTION_MASK, arranged
from jaxrl.envs.batched import with_privileged
from jaxrl.envs.envpool.importing import import_envpool, load_procgen
from jaxrl.envs.envpool.options import checked_options
from jaxrl.envs.gymnasium.spaces import spec_of
from jaxrl.envs.hosted import HostEnv, Pool
from jaxrl.envs.masks import masked_choices

_BYTES_PER_ENV = {"atari": 1_000_000, "procgen": 100_000, "mujoco.gym": 100_000}  # at the least
_LEAST_BYTES_PER_ENV = 4_000

# The entry of a robot's observation that only its simulator knows.
_PRIVILEGED = {"mujoco.playground": "privileged_state", "mujoco.mjlab": "critic"}

_FIRE = 1
# In these games, that action is not FIRE.
_WITHOUT_FIRE = {
    *("asterix", "backgammon", "crazy_climber", "freeway", "frogger", "journey_escape"),
    *("koolaid", "kung_fu_master", "lost_luggage", "ms_pacman", "pacman", "skiing"),
    *("surround", "tutankham", "video_checkers"),
}


class EnvpoolEnv(HostEnv):
    def __init__(self, name: str, options: Mapping[str, Any], reading: Reading) -> None:
        self._envpool, self._name = import_envpool(), name
        entries = self._envpool.registration.registry.specs
        if name not in entries:
            raise unknown("envpool env", name, entries)
        self._family = entries[name][0].removeprefix("envpool.")
        self.bytes_per_env = _BYTES_PER_ENV.get(self._family, _LEAST_BYTES_PER_ENV)
        self.renders_what_it_shows = self._family in ("atari", "procgen")
        if self._family == "procgen":
            load_procgen()
        try:
            defaults = self._envpool.make_spec(name).config._asdict()
        except Exception as error:
            raise ConfigError(
                f"env {name!r} could not be loaded ({one_line(error)}); install what it lacks"
            ) from error
        if defaults["max_num_players"] != 1:
            raise ConfigError(f"env {name!r} has several players; use a game for one")
        theirs = {option: x for option, x in options.items() if option != "privileged"}
        self._options = checked_options(name, self._family, defaults, theirs)
        # envpool's own episodic_life idles for up to 30 frames after each life, and drops what
        # they score. `_AtariPool` does that job.
        self._counts_lives = self._options.pop("episodic_life", False)
        game = defaults | self._options
        self.frame_stack = game["stack_num"] if self._family == "atari" else 1
        has_fire = game.get("full_action_space") or game.get("task") not in _WITHOUT_FIRE
        self._fires = bool(has_fire and game.get("use_fire_reset") and not reading.no_fire)
        with warnings.catch_warnings(action="ignore"):  # that it rounds its own bounds
            described = self._envpool.make_spec(name, **self._options)
            seen, self._actions = described.observation_space, described.action_space
        entries = dict(seen) if isinstance(seen, spaces.Dict) else {}
        mask, actions = entries.get(ACTION_MASK), self._actions
        self._joint: tuple[int, ...] | None = None
        if mask is not None and len(mask.shape) > 1 and not reading.raw_action_mask:
            # envpool declares several choices as a Box of whole numbers.
            actions, self._joint = masked_choices(actions.high + 1, mask.shape)
            seen = entries | {ACTION_MASK: spaces.MultiBinary(math.prod(mask.shape))}
        usual = tuple(entries.keys() & {_PRIVILEGED.get(self._family)})
        hidden = options.get("privileged", () if reading.no_privileged else usual)
        hidden = checked("env_options.privileged", hidden, tuple, items=(str, ...))
        self.spec = with_privileged(spec_of(seen, actions, reading.plain_spaces), hidden)

    def open(self, seeds: list[int]) -> Pool:
        shared = (self._start, self.spec, seeds, self.logged)
        if self._family == "atari":
            return _AtariPool(*shared, self._counts_lives, self._fires)
        if self._joint is not None:
            return _MaskedPool(*shared, self._joint, self._actions.dtype)
        return (_ProcgenPool if self._family == "procgen" else _Pool)(*shared)

    def info_numbers(self) -> list[str]:
        with contextlib.closing(self._start([0])) as pool:
            return [name for name, x in pool.reset()[1].items() if getattr(x, "size", 0) == 1]

    def _start(self, seeds: list[int]) -> Any:
        options = self._options | ({"render_mode": self.render_mode} if self.render_mode else {})
        # envpool would count the machine's cores, of which Slurm gives each task a few.
        options["num_threads"] = options.get("num_threads") or min(len(seeds), usable_cores())
        with warnings.catch_warnings(action="ignore"):
            pool = self._envpool.make(
                self._name, "gymnasium", num_envs=len(seeds), env_seed=seeds, **options
            )
            _ = pool.observation_space  # made on first use
        return pool


class _Pool(Pool):
    """envpool takes its seeds when it starts, and never again."""

    def __init__(
        self, start: Callable[[list[int]], Any], spec: Any, seeds: list[int], logged: Any
    ) -> None:
        super().__init__(start(seeds), spec, len(seeds), logged)
        self._start, self._ended = start, self._restarts

    def reseed(self, seeds: list[int]) -> None:
        self.vector.close()
        self.vector = self._start(seeds)

    def _reset(self) -> tuple[list[np.ndarray], Any]:
        observation, info = self.vector.reset()
        self._ended = np.zeros_like(self._restarts)
        return self._arrays(observation), info

    def _step(self, actions: list[np.ndarray]) -> tuple[Any, ...]:
        observation, *signals, info = self.vector.step(*actions)
        arrays = self._arrays(observation)
        if (which := self._restarts & ~self._ended).any():
            # A partial reset returns only the rows that it has reset.
            observation, fresh = self.vector.reset(options={"reset_mask": which})
            pairs = [*zip(arrays, self._arrays(observation), strict=True)]
            pairs += [(info[name], fresh[name]) for name in info.keys() & {"reward", "lives"}]
            for rows, new in pairs:
                rows[fresh["env_id"]] = new
            signals = [x * ~which for x in signals]
        self._ended = signals[1] | signals[2]
        return arrays, *signals, info

    def _arrays(self, observation: Any) -> list[np.ndarray]:
        return jax.tree.leaves(arranged(self.spec.observation, observation))


class _MaskedPool(_Pool):
    """An action has several parts, and its mask is flattened. `joint` is as in `masked_choices`."""

    def __init__(
        self, start: Any, spec: Any, seeds: list[int], logged: Any, joint: Any, dtype: Any
    ) -> None:
        super().__init__(start, spec, seeds, logged)
        self._joint, self._dtype = joint, dtype

    def _step(self, actions: list[np.ndarray]) -> tuple[Any, ...]:
        (chosen,) = actions
        parts = np.stack(np.unravel_index(chosen, self._joint), -1) if self._joint else chosen
        return super()._step([parts.astype(self._dtype)])

    def _arrays(self, observation: Any) -> list[np.ndarray]:
        mask = observation[ACTION_MASK]
        return super()._arrays({**observation, ACTION_MASK: mask.reshape(len(mask), -1)})


class _AtariPool(_Pool):
    """An episode is a whole game with its raw score, whatever the learner is shown.

    With `fires`, the action after a lost life is FIRE, without which Breakout serves no ball.
    """

    def __init__(
        self, start: Any, spec: Any, seeds: list[int], logged: Any, counts_lives: bool, fires: bool
    ) -> None:
        super().__init__(start, spec, seeds, logged)
        self._counts_lives, self._fires = counts_lives, fires
        self._lives, self._life_lost = np.zeros(len(seeds), np.int32), np.zeros(len(seeds), bool)

    def _step(self, actions: list[np.ndarray]) -> tuple[Any, ...]:
        return super()._step([np.where(self._life_lost & self._fires, _FIRE, *actions)])

    def _timestep(
        self, arrays: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        is_over = (terminated | truncated) & (info["terminated"] == 1)
        timestep = super()._timestep(arrays, reward, terminated | is_over, truncated, info)
        self._life_lost = (info["lives"] < self._lives) & ~timestep.first & self._counts_lives
        self._lives = info["lives"]
        return timestep._replace(score=info["reward"], life_lost=self._life_lost)


class _ProcgenPool(_Pool):
    """Procgen shows another level in place of an episode's final observation.

    There is nothing to bootstrap from, so a time limit terminates, as in its published results.
    """

    def _timestep(
        self, arrays: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> TimeStep:
        return super()._timestep(arrays, reward, terminated | truncated, truncated, info)
