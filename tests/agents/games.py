"""Tiny games with known answers, each in JAX and for PettingZoo. They work on either's arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pettingzoo
from gymnasium import spaces

from jaxrl import extend

ONE = spaces.Box(0, 1, (1,))


class Game:
    """`at(time, cue, actions, xp)` gives each agent's observation, reward and whether it ends."""

    seen = done = None
    is_cut = False  # whether the last step is a time limit
    length = 1


class Matrix(Game):
    """The best joint action is (2, 0), which one policy can play only if it knows who it is."""

    seen = dict.fromkeys(("agent_0", "agent_1"), ONE)
    done = dict.fromkeys(seen, spaces.Discrete(3))
    PAYS = np.array([[1.0, 0, 2], [0, 3, 0], [10, 1, 1]])

    def at(self, time, cue, actions, xp):
        paid = xp.asarray(self.PAYS)[actions["agent_0"], actions["agent_1"]]
        return dict.fromkeys(self.seen, (xp.ones(1), paid, time == 1))


class Signal(Game):
    """Only the speaker sees the cue, and the listener must name it. Their spaces differ."""

    seen = {"speaker": spaces.Discrete(2), "listener": spaces.Box(0, 1, (3,))}  # noqa: RUF012
    done = {"speaker": spaces.Discrete(3), "listener": spaces.Discrete(2)}  # noqa: RUF012
    length = 2

    def at(self, time, cue, actions, xp):
        paid = (time == 2) & (actions["listener"] == cue)
        heard = (xp.arange(3) == actions["speaker"]) * (time == 1) * 1.0
        return {"speaker": (cue, paid, time == 2), "listener": (heard, paid, time == 2)}


class Lives(Game):
    """Each step pays 1. One agent dies after 2, one plays all 5, and one joins for the last 2."""

    seen = dict.fromkeys(("short", "long", "late"), spaces.Discrete(6))
    done = dict.fromkeys(seen, spaces.Discrete(2))
    length = 5

    def at(self, time, cue, actions, xp):
        return {
            "short": (time, time <= 2, time >= 2),
            "long": (time, 1.0, time == 5),
            "late": (time, time > 3, (time < 3) | (time == 5)),
        }


class Endless(Game):
    """It pays 1 and 3 for ever, but for a time limit."""

    seen, done, is_cut, length = Matrix.seen, Matrix.done, True, 3

    def at(self, time, cue, actions, xp):
        return {"agent_0": (xp.ones(1), 1.0, False), "agent_1": (xp.ones(1), 3.0, False)}


class Hidden(Game):
    """The first sees the cue, and the second is paid it. The global state has it too."""

    seen, done = Matrix.seen, Matrix.done

    def at(self, time, cue, actions, xp):
        return {
            "agent_0": (xp.ones(1) * cue, -2.0 * cue, time == 1),
            "agent_1": (xp.zeros(1), cue, time == 1),
        }


class Recall(Game):
    """One must remember its cue past the death of the other."""

    seen = dict.fromkeys(("agent_0", "agent_1"), spaces.Box(-1, 1, (2,)))
    done, length = dict.fromkeys(seen, spaces.Discrete(2)), 3

    def at(self, time, cue, actions, xp):
        seen = xp.stack([(time == 0) * (2.0 * cue - 1), (time == 2) * 1.0])
        paid = (time == 3) & (actions["agent_1"] == cue)
        return {"agent_0": (seen, 0.0, time >= 1), "agent_1": (seen, paid, time == 3)}


class Compiled(extend.MultiEnv):
    def __init__(self, game):
        self.game, self.scale = game, 1.0
        self.observation_spaces, self.action_spaces = game.seen, game.done

    def reset(self, key):
        cue = jax.random.bernoulli(key).astype(jnp.int32)
        return self.step((jnp.int32(-1), cue), dict.fromkeys(self.game.seen, 0), key)

    def step(self, state, actions, key):
        time, cue = state[0] + 1, state[1]
        is_cut = self.game.is_cut & (time == self.game.length)
        each = self.game.at(time, cue, actions, jnp).items()
        return (time, cue), {
            name: extend.TimeStep(seen, self.scale * paid, terminated=ends, truncated=is_cut)
            for name, (seen, paid, ends) in each
        }


class Hosted(pettingzoo.ParallelEnv):
    def __init__(self, game):
        self.game, self.possible_agents, self.metadata = game, list(game.seen), {}
        self.observation_space, self.action_space = game.seen.get, game.done.get

    def reset(self, seed=None, options=None):
        self.chance = np.random.default_rng(seed) if seed is not None else self.chance
        self.time, self.cue, self.agents = -1, self.chance.integers(2), []
        return self.step({})[0], {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        actions = dict.fromkeys(self.possible_agents, 0) | actions
        each = self.game.at(self.time, self.cue, actions, np).items()
        each = {name: x for name, x in each if name in self.agents or not x[2]}
        is_cut = self.game.is_cut and self.time == self.game.length
        self.agents = [name for name, x in each.items() if not (x[2] or is_cut)]
        columns = ({name: x[i] for name, x in each.items()} for i in range(3))
        return *columns, dict.fromkeys(each, is_cut), {name: {"cue": self.cue} for name in each}


def compiled(game):
    return Compiled(game())


def hosted(game):
    return lambda: Hosted(game())
