"""jaxrl's steps of single agents, in an environment whose cost for each stays the same."""

import gymnasium
import jax
import jax.numpy as jnp
from common import finish, peak_mib, read_job, timed, variant

import jaxrl
from jaxrl import extend


class Crowd(extend.MultiEnv):
    """Each agent pushes one of its numbers toward 0."""

    def __init__(self, count: int) -> None:
        names = [f"agent_{i}" for i in range(count)]
        self.observation_spaces = dict.fromkeys(names, gymnasium.spaces.Box(-9, 9, (5,)))
        self.action_spaces = dict.fromkeys(names, gymnasium.spaces.Discrete(5))

    def reset(self, key: jax.Array) -> tuple:
        return self._shown(jax.random.uniform(key, (len(self.action_spaces), 5)), 0)

    def step(self, state: tuple, actions: dict, key: jax.Array) -> tuple:
        pushed = jax.nn.one_hot(jnp.stack([actions[x] for x in self.action_spaces]), 5)
        return self._shown(state[0] * (1 - pushed / 2), state[1] + 1)

    def _shown(self, numbers: jax.Array, time: jax.Array) -> tuple:
        rows = zip(self.action_spaces, numbers, -numbers.sum(1), strict=True)
        each = {name: extend.TimeStep(x, paid, truncated=time == 25) for name, x, paid in rows}
        return (numbers, time), each


settings, (seed,) = read_job(assumed={})
count = int(variant())
sizes = {name: settings[name] // count for name in ("num_envs", "total_steps")}
config = jaxrl.load_config(settings | sizes)
jaxrl.tune_cpu(config)
train, key = jax.jit(jaxrl.ppo.make_train(config, env=Crowd(count))), jax.random.key(seed)
program, compile_seconds = timed(lambda: train.lower(key).compile())
result, seconds = timed(lambda: jax.block_until_ready(program(key)))
finish(
    ["jaxrl", "jax"],
    device=jax.devices()[0].device_kind,
    compile_seconds=compile_seconds,
    steps_per_second=config.last_step * count / seconds,
    peak_mib=peak_mib(),
    returns=[float(result.metrics["episode_return"][-1])],
)
