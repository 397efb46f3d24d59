"""jaxrl's host runner, timed by a clock inside the environment from the third rollout on."""

import functools
import importlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import gymnasium
import jax
import numpy as np
from common import WARM_UP, finish, peak_mib, read_job, timed, variant

import jaxrl
from jaxrl.core.records import UserObjects
from jaxrl.envs.hosted import HostEnv
from jaxrl.envs.making import make_env
from jaxrl.training.making import build_trains
from jaxrl.training.setup import prepare

WAIT_SECONDS = 0.005  # for each environment, to step or to choose an action
LEARN_SECONDS = 0.5
STEPS_PER_TURN = 50


class Tiny(nn.Module):
    """Sixteen features of a 7x7 grid of pixels."""

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        return nn.tanh(nn.Dense(16)(frames[:, :, ::12, ::12].reshape(len(frames), -1) / 255))


class Waiting(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return super().step(action)


def delayed(program: Any, seconds: float) -> Any:
    """As on an accelerator, whichever device runs `program` is busy with it for so long."""

    def call(*arguments: Any) -> Any:
        results = program(*arguments)
        (device,) = jax.tree.leaves(results)[0].devices()
        queues[device].submit(time.sleep, seconds).result()
        return results

    queues = _queues()
    return call


@functools.cache
def _queues() -> dict[Any, ThreadPoolExecutor]:
    return {device: ThreadPoolExecutor(1) for device in jax.local_devices()}


class BarePool:
    """envpool alone, with random actions that are drawn beforehand."""

    def __init__(self, name: str, count: int, options: dict[str, Any]) -> None:
        import envpool

        options = options | {"episodic_life": False}  # as in jaxrl's pool
        self.pool = envpool.make(name, "gymnasium", num_envs=count, **options)
        self.pool.reset()
        self.rng, self.count, self.steps, self.seconds = np.random.default_rng(0), count, 0, 0.0

    def take_turn(self) -> None:
        shape = (STEPS_PER_TURN, self.count)
        actions = self.rng.integers(self.pool.action_space.n, size=shape, dtype=np.int32)
        self.seconds += timed(lambda: [self.pool.step(row)[1] for row in actions])[1]
        self.steps += actions.size


class BareZoo:
    """PettingZoo's environments alone, with random actions that are drawn beforehand."""

    def __init__(self, module: str, count: int) -> None:
        self.envs = [importlib.import_module(module).parallel_env() for _ in range(count)]
        self.steps, self.seconds = 0, 0.0
        for env in self.envs:
            env.reset(seed=0)

    def take_turn(self) -> None:
        env = self.envs[0]
        draw = lambda: {x: env.action_space(x).sample() for x in env.possible_agents}  # noqa: E731
        self.seconds += timed(functools.partial(self._play, [draw() for _ in range(10)]))[1]

    def _play(self, rows: list[dict[str, Any]]) -> None:
        for actions, env in itertools.product(rows, self.envs):
            self.steps += bool(env.agents)
            env.step(actions) if env.agents else env.reset()


class Clocked(HostEnv):
    """A `rival` takes turns with it, off the clock, so that both meet the same busy spells."""

    def __init__(self, env: HostEnv, rival: Any) -> None:
        self.env, self.spec, self.rival, self.times = env, env.spec, rival, []
        self.time_limit, self.frame_stack, self.has_clock = env.time_limit, env.frame_stack, False
        self.logged = env.logged

    def methods(self, *names: str) -> list[Any]:
        return self.env.methods(*names)

    def open(self, seeds: list[int]) -> Any:
        pool = self.env.open(seeds)
        if self.has_clock:  # The first part of a pool has it.
            return pool
        step, self.has_clock = pool.step, True

        def clocked_step(action: Any) -> Any:
            self.times.append(time.perf_counter() - (self.rival.seconds if self.rival else 0))
            if self.rival and len(self.times) % STEPS_PER_TURN == 0:
                self.rival.take_turn()
            return step(action)

        pool.step = clocked_step
        return pool


settings, (seed,) = read_job(assumed={})
config = jaxrl.load_config(settings)
if is_waiting := variant() in ("waiting", "delayed"):
    config = jaxrl.load_config(config, env=f"gymnasium:{config.env}")
# One more rollout, whose first step stops the clock.
untimed = WARM_UP + getattr(config, "warm_up_updates", 0)
updates = untimed + config.num_updates + 1
rows = min(updates, 25)  # `phases` covers the timed updates exactly only with a row for each.
config = jaxrl.load_config(config, total_steps=updates * config.steps_per_update, num_logs=rows)
jaxrl.tune_cpu(config)
source = config.env
if is_waiting:
    source = lambda: Waiting(gymnasium.make(settings["env"]))  # noqa: E731
network = rival = None
if variant() == "tiny":
    name = config.env.removeprefix("envpool:")
    network, rival = Tiny(), BarePool(name, config.num_envs, dict(config.env_options))
if variant() == "zoo":
    rival = BareZoo(config.env.removeprefix("pettingzoo:"), config.num_envs)
env = Clocked(make_env(source, config.env_options), rival)
runner = prepare(config, UserObjects(env, network=network))
if variant() == "delayed":
    runner.update, (acting,) = delayed(runner.update, LEARN_SECONDS), runner.acting
    acting.act = delayed(acting.act, WAIT_SECONDS * config.num_envs / config.num_actor_threads)
train = build_trains(runner, UserObjects())(config)
metrics = jax.device_get(train(jax.random.key(seed)).metrics)

starts, measured = env.times[:: config.rollout_length], slice(WARM_UP, -1)
phases = {name: float(x[measured].sum()) for name, x in metrics.items() if "time/" in name}
seconds = phases["time/learn"] if variant() == "learn" else starts[-1] - starts[untimed]
finish(
    ["jaxrl", "jax", "flax", "optax", "gymnasium"] + ["envpool"] * ("envpool:" in config.env),
    device=jax.devices()[0].device_kind,
    steps_per_second=(settings["total_steps"] - int(metrics["episodes"][WARM_UP:].sum())) / seconds,
    peak_mib=peak_mib(),
    seconds=seconds,
    phases=phases,
    rivals={"bare pool": rival.steps / rival.seconds} if rival and rival.steps else {},
)
