"""A PettingZoo environment as one Gymnasium environment. Imports no JAX, for subprocesses."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxrl.core.errors import ConfigError, missing_extra, one_line
from jaxrl.envs.containers import kinds_of
from jaxrl.envs.gymnasium.group import action_of, as_member, leaves_of, number_in, write_row

_MASK = "action_mask"


def maker_in(module: str) -> Callable[..., Any]:
    if importlib.util.find_spec("pettingzoo") is None:
        raise missing_extra("env prefix 'pettingzoo'", "pettingzoo")
    try:
        found = importlib.import_module(module)
        return getattr(found, "parallel_env", None) or found.env
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"env names the module {module!r} ({one_line(error)}); install it, and name one with a "
            "parallel_env, as in pettingzoo:mpe2.simple_spread_v4"
        ) from error


class Joined(gymnasium.Env):
    """Its observation and its action are tuples of the arrays that a `JointSpec` has."""

    def __init__(self, make: Callable[..., Any], shows_state: bool, /, **options: Any) -> None:
        self.zoo_env = make(**options)
        self.inner = env = _parallel(self.zoo_env)
        self.render_mode = getattr(env, "render_mode", None)
        self.seen = {agent: env.observation_space(agent) for agent in env.possible_agents}
        self.done = {agent: env.action_space(agent) for agent in env.possible_agents}
        _, infos = env.reset(seed=0)
        self._masks_in_info = any(_MASK in x for x in infos.values() if isinstance(x, Mapping))
        if self._masks_in_info:
            self.seen = {agent: _with_mask(x, self.done[agent]) for agent, x in self.seen.items()}
        kinds = kinds_of(self.seen, self.done)
        self._kinds = [(x, leaves_of(self.seen[x[0]]), leaves_of(self.done[x[0]])) for x in kinds]
        self._rows = {agent: i for i, agent in enumerate(a for kind in kinds for a in kind)}
        seen_parts = [(len(x), space) for x, seen, _ in self._kinds for _, space in seen]
        self.state_size = _state_size(env) if shows_state else 0
        others = [(len(self._rows), 3), *[(self.state_size,)] * bool(self.state_size)]
        self.observation_space = spaces.Tuple(
            [*(_stacked(*x) for x in seen_parts), *(spaces.Box(-np.inf, np.inf, x) for x in others)]
        )
        self.action_space = spaces.Tuple(
            [_stacked(len(x), space) for x, _, done in self._kinds for _, space in done]
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seen, infos = self.inner.reset(seed=seed, options=options)
        self._playing = set(self.inner.agents)
        signals = np.zeros((len(self._rows), 3), np.float32)
        signals[:, 1] = [agent not in self._playing for agent in self._rows]
        return self._observation(seen, infos, signals), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        arrays, actions = iter(action), {}
        for agents, _, done in self._kinds:
            own = [as_member(space, next(arrays)) for _, space in done]
            for index, agent in enumerate(agents):
                if agent in self._playing:
                    actions[agent] = action_of(self.done[agent], iter(own), index)
        seen, rewards, terminations, truncations, infos = self.inner.step(actions)
        listed, rows = set(self.inner.agents), []
        for agent in self._rows:
            ended, is_cut = terminations.get(agent, False), truncations.get(agent, False)
            ended = ended or not (is_cut or agent in listed)
            rows.append((rewards.get(agent, 0), ended, is_cut and not ended))
        self._playing = {agent for agent, x in zip(self._rows, rows, strict=True) if not any(x[1:])}
        signals, is_over = np.array(rows, np.float32), not self._playing
        is_cut = is_over and any(rows[self._rows[agent]][2] for agent in actions)
        reward = float(sum(x[0] for x in rows)) / len(rows)
        observation, info = (
            self._observation(seen, infos, signals),
            _means(infos) if is_over else {},
        )
        return observation, reward, is_over and not is_cut, is_cut, info

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def _observation(self, seen: Any, infos: Any, signals: np.ndarray) -> tuple[np.ndarray, ...]:
        arrays = []
        for agents, leaves, _ in self._kinds:
            own = [np.zeros((len(agents), *space.shape), space.dtype) for _, space in leaves]
            for index, agent in enumerate(agents):
                if agent in seen or agent in self._playing:
                    write_row(own, leaves, index, self._masked(agent, seen.get(agent), infos))
            arrays += own
        return *arrays, signals, *([np.ravel(self.inner.state())] if self.state_size else [])

    def _masked(self, agent: Any, observation: Any, infos: Any) -> Any:
        if not self._masks_in_info:
            return observation
        mask = infos.get(agent, {}).get(_MASK, np.ones(self.seen[agent][_MASK].shape))
        own = observation if isinstance(observation, Mapping) else {"observation": observation}
        return {**own, _MASK: mask}


def _parallel(env: Any) -> Any:
    if not hasattr(env, "agent_iter"):
        return env
    if not env.metadata.get("is_parallelizable"):
        raise ConfigError(
            f"{env} is turn-based, and jaxrl's agents act at once; write it as a ParallelEnv, with "
            "an action mask that leaves the waiting side only a pass"
        )
    return importlib.import_module("pettingzoo.utils").aec_to_parallel(env)


def _state_size(env: Any) -> int:
    try:
        return int(np.size(env.state()))
    except NotImplementedError:
        return 0


def _with_mask(seen: Any, done: Any) -> spaces.Dict:
    entries = dict(seen.spaces) if isinstance(seen, spaces.Dict) else {"observation": seen}
    count = int(np.sum(getattr(done, "nvec", getattr(done, "n", 1))))
    return spaces.Dict({**entries, _MASK: spaces.MultiBinary(count)})


def _stacked(count: int, space: Any) -> spaces.Box:
    """It has no bounds but those of its type."""
    kind = space.dtype.kind
    ends = (0, 1) if kind == "b" else (-np.inf, np.inf)
    if kind in "iu":
        ends = np.iinfo(space.dtype).min, np.iinfo(space.dtype).max
    return spaces.Box(ends[0], ends[1], (count, *space.shape), space.dtype)


def _means(infos: Any) -> dict[str, Any]:
    each = [x for x in infos.values() if isinstance(x, Mapping)]
    numbers = {name: [number_in(x, name) for x in each] for name in set().union(*each)}
    known = ((name, [x for x in found if x is not None]) for name, found in numbers.items())
    return {name: np.mean(found) for name, found in known if found}
