"""Tiny environments with known answers, and shortcuts that several test files share."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

from jaxrl.core.records import UserObjects
from jaxrl.envs.hosted import HostEnv
from jaxrl.envs.making import make_env
from jaxrl.networks.policy import Policy
from jaxrl.training.making import build_trains
from jaxrl.training.runners import streams
from jaxrl.training.setup import make_envs, make_runner

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/runs/stored"
KEY = jax.random.key(0)
ONE_STEP = {"observations": [[0.0], [1.0]], "actions": [[0.5]], "rewards": [1.0]}
ONE_STEP |= {"terminations": [True], "truncations": [False]}
# For comparing with a formula of the raw observations and rewards.
RAW = {"normalize_observations": False, "normalize_returns": False}


@struct.dataclass
class State(environment.EnvState):
    cue: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 1000
    terminate_at: int = 1000
    reward: float = 1.0


class Constant(environment.Environment):
    """Pays `reward` on every step, and always looks the same."""

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        state = State(time=0, cue=jax.random.bernoulli(key).astype(jnp.int32))
        return self.look(state, params), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward = self.pay(key, state, action, params)
        return self.look(state, params), state, reward, self.ends(state, params), {}

    def look(self, state, params):
        return jnp.ones(1)

    def pay(self, key, state, action, params):
        return params.reward

    def ends(self, state, params):
        return state.time >= params.terminate_at

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 1, (1,))


class Clock(Constant):
    """Shows the time."""

    def look(self, state, params):
        return jnp.asarray(state.time, jnp.float32)[None]


class Memory(Constant):
    """Shows a cue once, and pays 1 for repeating it on the fourth step. Guessing earns 0.5."""

    def look(self, state, params):
        return jnp.array([(state.time == 0) * (2.0 * state.cue - 1), state.time / 4])

    def pay(self, key, state, action, params):
        return (state.time == 4) & (action == state.cue)

    def ends(self, state, params):
        return state.time >= 4


class ShortOrLong(Constant):
    """Half of the episodes last 1 step, and half 20."""

    def ends(self, state, params):
        return state.time >= 1 + 19 * state.cue


class Target(Constant):
    """One step, which pays most for the action [[0.5, -0.5]]."""

    def pay(self, key, state, action, params):
        assert action.shape == (1, 2)
        return -jnp.square(action - jnp.array([[0.5, -0.5]])).sum()

    def ends(self, state, params):
        return True

    def action_space(self, params):
        return spaces.Box(-1.0, 1.0, (1, 2))


class Structured(Constant):
    """Shows its cue as the discrete entry of a dict, and pays for repeating it."""

    def look(self, state, params):
        return {"cue": state.cue, "noise": (jnp.ones((2, 2), jnp.uint8), jnp.zeros(()))}

    def pay(self, key, state, action, params):
        return action == state.cue

    def ends(self, state, params):
        return True

    def observation_space(self, params):
        return spaces.Dict({"cue": spaces.Discrete(2)})


class Poisoned(Clock):
    """Pays NaN on step `terminate_at`, and goes on."""

    def ends(self, state, params):
        return False

    def pay(self, key, state, action, params):
        return jnp.where(state.time == params.terminate_at, jnp.nan, 1.0)


class OnHost(HostEnv):
    """A compiled environment stepped from Python, with the keys that its own runner gives it."""

    waiting, is_on_device = None, False

    def __init__(self, name, options, first_number=0, steps_per_episode=0):
        self.env, self.first_number = make_env(name, options), first_number
        self.spec, self.origin = self.env.spec, streams.origin_of(KEY)
        self.may_blow_up = getattr(self.env, "may_blow_up", False)
        self.time_limit, self.steps_per_episode = (
            getattr(self.env, "time_limit", 0),
            steps_per_episode,
        )
        self.jitted_reset, self.jitted_step = jax.jit(self.env.reset), jax.jit(self.env.step)

    def open(self, seeds):
        self.numbers, self.update = self.first_number + np.arange(len(seeds)), -1
        return self

    def reset(self):
        keys = streams.key_at(self.origin, streams.START, self.numbers, max(self.update, 0))
        self.position = self.update * self.steps_per_episode
        self.state, self.now = self.jitted_reset(keys)
        return jax.device_get(self.now)

    def step(self, action):
        keys = streams.key_at(self.origin, streams.STEP, self.numbers, self.position)
        self.state, self.now = self.jitted_step(self.state, self.now.last, action, keys)
        self.position += 1
        return jax.device_get(self.now)

    def interrupt(self, which):
        self.now = self.now._replace(terminated=self.now.terminated | which)

    def move(self, options):
        assert not options

    def reseed(self, seeds):
        self.update += 1

    def close(self):
        pass


def only(*names):
    """For a test of what the algorithms share, in place of all of the `algorithm` fixture's."""
    return pytest.mark.parametrize("algorithm", names, indirect=True)


def paired(argument, **cases):
    """Each of `cases` is a list of algorithms' names, and then the argument's value for them."""
    pairs = [
        pytest.param(name, x[-1], id=f"{name}-{k}") for k, x in cases.items() for name in x[:-1]
    ]
    return pytest.mark.parametrize(("algorithm", argument), pairs, indirect=["algorithm"])


def small(algorithm, updates=4, **changes):
    """A config that trains in no time."""
    fields = {"num_envs": 4, "rollout_length": 16, "hidden_sizes": (8,)}
    fields |= {"recurrent_size": 8} if changes.get("recurrent", "none") != "none" else {}
    fields |= changes
    fields.setdefault("total_steps", updates * fields["num_envs"] * fields["rollout_length"])
    return algorithm.Config(**fields)._inheriting()  # Some networks have no use for its sizes.


def floats_of(config):
    """The float settings that `train` takes, and that act with one agent and no dataset."""
    idle = {"stop_at_return", "opponent_share", "demonstrations"}
    idle |= {"adam_beta1"} if config.optimizer == "rmsprop" else set()
    found = dataclasses.asdict(config).items()
    return {name: x for name, x in found if isinstance(x, float) and name not in idle}


def full_batch(config):
    """One gradient step per update, on all rows."""
    if hasattr(config, "num_minibatches"):
        return dataclasses.replace(config, num_minibatches=1, num_epochs=1)
    return config


def runner_of(config, env=None, **others):
    if config.is_offline and not config.dataset:
        others = {"dataset": [ONE_STEP]} | others
    own = UserObjects(env, **others)
    return make_runner(config, make_envs(config, own), own)


def trained(runner):
    return build_trains(runner, UserObjects())(runner.config)(KEY)


def collect(runner, warm_up=0):
    """A learner's state after `warm_up` updates, and the trajectory that it would learn from."""

    @jax.jit
    def run(key):
        state = runner.init(key)
        if warm_up:
            state = runner.advance(state, warm_up, jnp.array(True))
        return state.learner, runner.collect(state, state.actors).trajectory

    return run(KEY)


def play(env, steps, count=1):
    """Timesteps `[steps, count]` under random actions."""

    def step(now, key):
        state, timestep = now
        action = jax.random.randint(key, (count,), 0, env.spec.action.size)
        now = env.step(state, timestep.last, action, jax.random.split(key, count))
        return now, now[1]

    start = env.reset(jax.random.split(KEY, count))
    return jax.lax.scan(step, start, jax.random.split(KEY, steps))[1]


def _homeless(tree):
    """Policies that are otherwise alike may have had different `env_options`."""

    def is_policy(x):
        return isinstance(x, Policy)

    return jax.tree.map(
        lambda x: x.replace(home=None) if is_policy(x) else x, tree, is_leaf=is_policy
    )


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, *_homeless((a, b)))


def assert_close(a, b, tolerance=1e-5):
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), *_homeless((a, b))
    )


def untimed(metrics):
    return {name: x for name, x in metrics.items() if not name.startswith("time/")}


def member(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def clean_environment():
    is_quick = os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1"
    dropped = {"PJRT_NPROC", "MPLBACKEND"}  # Importing envpool sets the second.
    dropped |= set() if is_quick else {"XLA_FLAGS", "GLIBC_TUNABLES"}
    return {k: v for k, v in os.environ.items() if k not in dropped}


def python(*arguments, cwd=None):
    """Run a fresh interpreter."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=clean_environment(), capture_output=True, text=True, timeout=600
    )
