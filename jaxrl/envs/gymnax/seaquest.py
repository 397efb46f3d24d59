"""gymnax's MinAtar Seaquest, stepped on only as many rows as its objects can fill.

gymnax has room for 100 objects of each kind, and tests every bullet against every enemy. At the
game's own pace, at most 30 enemies are alive: in the end one appears on each step, and takes 30
steps to cross. Each fires twice, its bullets last 10 steps, and so there are at most 20 of those.
"""

import functools
import importlib.util
import types
from typing import Any

import jax
import jax.numpy as jnp
from gymnax.environments.minatar import seaquest, seaquest_helpers

ROOM = 32
KINDS = ("f_bullets", "e_bullets", "e_fish", "e_subs", "divers")

_PACE = (
    *("init_spawn_speed", "init_move_interval", "enemy_shot_interval"),
    *("diver_spawn_speed", "diver_move_interval"),
)


def has_own_pace(env: Any, params: Any) -> bool:
    """Whether this is that game, with no option that could bring more objects."""
    if type(env) is not seaquest.MinSeaquest or "step_env" in vars(env):
        return False
    pairs = ((getattr(params, name), getattr(env.default_params, name)) for name in _PACE)
    return all(isinstance(given, int) and given == own for given, own in pairs)


def step_env(key: Any, state: Any, action: Any, params: Any) -> tuple[Any, ...]:
    """As the game's own, for params that `has_own_pace` accepts."""
    few = state.replace(**{kind: getattr(state, kind)[:ROOM] for kind in KINDS})
    observation, few, *others = _small_game().step_env(key, few, action, params)
    spare = ((0, seaquest_helpers.MAX_ENTITIES - ROOM), (0, 0))
    return observation, few.replace(**{x: jnp.pad(getattr(few, x), spare) for x in KINDS}), *others


@functools.cache
def _small_game() -> Any:
    """The size is a constant of gymnax's modules, so it is changed in private copies of them."""
    helpers, game = _copy_of(seaquest_helpers), _copy_of(seaquest)
    vars(helpers).update(MAX_ENTITIES=ROOM)
    vars(game).update({name: x for name, x in vars(helpers).items() if name[0] != "_"})
    with jax.core.eval_context():
        return game.MinSeaquest()


def _copy_of(module: Any) -> types.ModuleType:
    copy = importlib.util.module_from_spec(module.__spec__)
    module.__spec__.loader.exec_module(copy)
    return copy
