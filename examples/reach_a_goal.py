"""Hindsight replay on bit flipping, where random play almost never reaches the goal."""

import gymnasium
import jax
import jax.numpy as jnp

import jaxrl
from jaxrl import extend


class Bits(extend.Env):
    """An action flips one bit. Each step costs 1, until all bits are as desired."""

    def __init__(self, count: int = 15) -> None:
        bits = gymnasium.spaces.MultiBinary(count)
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space, self.time_limit = gymnasium.spaces.Discrete(count), count

    def compute_reward(self, achieved: jax.Array, desired: jax.Array, info: dict) -> jax.Array:
        return -1.0 * (achieved != desired).any()

    def reset(self, key: jax.Array) -> tuple:
        bits, goal = jax.random.bernoulli(key, shape=(2, self.time_limit))
        seen = {"achieved_goal": bits, "desired_goal": goal}
        return (seen, 0), extend.TimeStep(seen)

    def step(self, state: tuple, action: jax.Array, key: jax.Array) -> tuple:
        seen, time = state[0], state[1] + 1
        bits = seen["achieved_goal"] ^ (jnp.arange(self.time_limit) == action)
        reward, seen = (
            self.compute_reward(bits, seen["desired_goal"], {}),
            seen | {"achieved_goal": bits},
        )
        ends = {"terminated": reward == 0, "truncated": time == self.time_limit}
        return (seen, time), extend.TimeStep(seen, reward, **ends, info={"success": reward == 0})


CONFIG = jaxrl.dqn.Config(
    total_steps=12_000,
    hindsight_goals=4,
    num_envs=1,
    n_step=1,
    gamma=0.9,
    hidden_sizes=(256,),
    batch_size=128,
    warm_up_steps=200,
    target_period=50,
)

if __name__ == "__main__":
    policy = jaxrl.dqn.make_train(CONFIG, env=Bits())(jax.random.key(0)).policy
    scores = jaxrl.evaluate(policy, Bits(), jax.random.key(1), log_info=["success"])
    print(f"return {scores.returns.mean():.2f} and success {scores.info['success'].mean():.2f}")
