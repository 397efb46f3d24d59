"""JaxMARL's environments, as `jaxmarl:NAME`."""

import contextlib
import io
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl import extend
from jaxrl.core.errors import unknown
from jaxrl.extend import ConfigError, TimeStep
from jaxrl.suites.wrapping import swapped

# It lists the extras that it lacks, and replaces a notebook's two streams with the process's.
with (
    contextlib.redirect_stdout(io.StringIO()) as _unread,
    contextlib.redirect_stderr(sys.stderr),
    swapped(sys, "__stdout__", _unread),
):
    import jaxmarl
    from jaxmarl.environments import overcooked, smax

__all__ = ["JaxMARL"]

_PIXELS = 320
_COLOURS = np.array([(31, 119, 180), (214, 39, 40), (90, 90, 90)], np.uint8)


class JaxMARL(extend.MultiEnv):
    """A JaxMARL environment as an `extend.MultiEnv`.

    `shaping` is the weight of the shaped rewards that Overcooked offers. The logs leave them out.
    """

    def __init__(self, env: Any, *, shaping: float = 0.0) -> None:
        self.env, self.shaping = env, shaping
        self._clock = int(getattr(env, "max_steps", 0))
        self.time_limit = self._clock and self._clock + 1  # Some take one more step than they say.
        self.action_spaces = {agent: _space(env.action_space(agent)) for agent in env.agents}
        raw, state = jax.eval_shape(env.reset, jax.random.key(0))
        self._legal = None
        if all(isinstance(x, spaces.Discrete) for x in self.action_spaces.values()):
            for name in ("get_avail_actions", "get_legal_moves"):
                with contextlib.suppress(AttributeError, NotImplementedError):
                    jax.eval_shape(getattr(env, name), state)
                    self._legal = getattr(env, name)
        # Some declare other shapes than they give.
        seen = jax.eval_shape(self._seen, raw, state)
        self.observation_spaces = {a: jax.tree.map(_like, seen[a]) for a in env.agents}
        if "world_state" in raw:
            self.global_state = lambda state: env.get_world_state(state[0])

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, dict[str, TimeStep]]:
        raw, state = self.env.reset(key)
        return (state, 0), {agent: TimeStep(x) for agent, x in self._seen(raw, state).items()}

    def step(
        self, state: PyTree, actions: dict[str, Any], key: PRNGKeyArray
    ) -> tuple[PyTree, dict[str, TimeStep]]:
        # Its `step` would reset, and lose the final observation.
        (raw, inner, rewards, dones, info), count = (
            self.env.step_env(key, state[0], actions),
            state[1],
        )
        is_over, each = dones["__all__"], {}
        is_late = is_over & (self._clock > 0) & (count + 1 >= self._clock)
        numbers = {n: x for n, x in info.items() if isinstance(x, Array) and not x.shape}
        for agent, seen in self._seen(raw, inner).items():
            terminated = (dones[agent] | is_over) & ~is_late
            if (battle := self._battle(inner)) is not None:  # It has no flag for a time limit.
                allies, enemies = (
                    x.any() for x in jnp.split(battle.unit_alive, [self.env.num_allies])
                )
                terminated, numbers = dones[agent] | ~allies | ~enemies, {"won": allies & ~enemies}
            reward = rewards[agent]
            if "shaped_reward" in info:
                reward += self.shaping * info["shaped_reward"][agent]
            signals = (reward, False, terminated, is_over, rewards[agent])
            each[agent] = TimeStep(seen, *signals, info=numbers)
        return (inner, count + 1), each

    def render(self, state: PyTree) -> np.ndarray:
        env, state = self.env, jax.device_get(state[0])
        if (battle := self._battle(state)) is not None:
            radii = env.unit_type_radiuses[battle.unit_types] * battle.unit_alive
            half = max(env.map_width, env.map_height) / 2
            return _discs(battle.unit_positions / half - 1, radii / half, battle.unit_teams)
        if hasattr(state, "p_pos"):
            kinds = [int("adversary" in x) for x in env.agents] + [2] * env.num_landmarks
            return _discs(state.p_pos / 1.5, env.rad / 1.5, kinds)
        if not isinstance(env, overcooked.Overcooked):
            raise ConfigError("env cannot be rendered; record one of MPE, SMAX or overcooked")
        from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

        wall = env.agent_view_size - 2
        held = {"agent_dir_idx": state.agent_dir_idx, "agent_inv": state.agent_inv}
        return OvercookedVisualizer._render_grid(state.maze_map[wall:-wall, wall:-wall], **held)

    def _battle(self, state: PyTree) -> Any:
        state = getattr(state, "state", state)
        return state if hasattr(state, "unit_alive") else None

    def _seen(self, raw: dict[str, Array], state: PyTree) -> dict[str, PyTree]:
        seen = {agent: jax.tree.map(jnp.float32, raw[agent]) for agent in self.env.agents}
        if self._legal is None:
            return seen
        legal = self._legal(state)
        return {a: {"observation": x, "action_mask": legal[a] != 0} for a, x in seen.items()}


def _space(space: Any) -> spaces.Space:
    if hasattr(space, "low"):
        low, high = (np.full(space.shape, x, np.float32) for x in (space.low, space.high))
        return spaces.Box(low, high)
    if hasattr(space, "num_categories"):
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    return spaces.Discrete(int(space.n))


def _like(x: Any) -> spaces.Space:
    return spaces.MultiBinary(x.shape) if x.dtype == bool else spaces.Box(-np.inf, np.inf, x.shape)


def _discs(centres: Any, radii: Any, kinds: Any) -> np.ndarray:
    """In a square from -1 to 1. The first is on top."""
    picture = np.full((_PIXELS, _PIXELS, 3), 255, np.uint8)
    y, x = np.meshgrid(np.linspace(1, -1, _PIXELS), np.linspace(-1, 1, _PIXELS), indexing="ij")
    for (a, b), radius, kind in list(zip(np.asarray(centres), np.asarray(radii), kinds))[::-1]:  # noqa: B905
        picture[np.hypot(x - a, y - b) < radius] = _COLOURS[int(kind)]
    return picture


def make(env: Any, shaping: float | None = None, **options: Any) -> JaxMARL:
    if not isinstance(env, str) and options:
        raise ConfigError("env_options cannot reach an environment that is built; pass them to it")
    known = {"scenario": smax.smax_env.MAP_NAME_TO_SCENARIO}
    known |= {"layout": overcooked.overcooked_layouts} if env == "overcooked" else {}
    for name, choices in known.items():
        if isinstance(choice := options.get(name), str):
            if choice not in choices:
                raise unknown(name, choice, choices)
            options[name] = choices[choice]
    if shaping is not None and "overcooked" not in f"{env}".lower():
        raise ConfigError("shaping is for Overcooked; leave it out")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        built = jaxmarl.make(env, **options) if isinstance(env, str) else env
    return JaxMARL(built, shaping=shaping or 0.0)


def names() -> list[str]:
    return jaxmarl.registered_envs
