"""Your own environment in JAX, with a dict observation and an action mask.

A knapsack holds 8 units. Each step packs one item, and items that no longer fit are masked.
"""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

import jaxrl

SIZES, VALUES, CAPACITY = (1, 3, 5, 6), (1.0, 4.0, 8.0, 9.0), 8  # The best is 5 + 3, worth 12.


@struct.dataclass
class State(environment.EnvState):
    room: jax.Array


class Knapsack(environment.Environment):
    def reset_env(self, key: jax.Array, params: environment.EnvParams) -> tuple:
        state = State(time=0, room=jnp.int32(CAPACITY))
        return self.observe(state), state

    def step_env(
        self, key: jax.Array, state: State, action: jax.Array, params: environment.EnvParams
    ) -> tuple:
        state = State(time=state.time + 1, room=state.room - jnp.array(SIZES)[action])
        # Only a true end is a termination. gymnax reports the time limit separately.
        return self.observe(state), state, jnp.array(VALUES)[action], state.room == 0, {}

    def observe(self, state: State) -> dict[str, jax.Array]:
        return {"room": state.room, "action_mask": jnp.array(SIZES) <= state.room}

    @property
    def default_params(self) -> environment.EnvParams:
        return environment.EnvParams(max_steps_in_episode=20)

    def action_space(self, params: environment.EnvParams) -> spaces.Space:
        return spaces.Discrete(len(SIZES))

    def observation_space(self, params: environment.EnvParams) -> spaces.Space:
        mask = spaces.Box(0, 1, (len(SIZES),), bool)
        return spaces.Dict({"room": spaces.Discrete(CAPACITY + 1), "action_mask": mask})


if __name__ == "__main__":
    train = jaxrl.ppo.make_train(jaxrl.ppo.Config(total_steps=50_000), env=Knapsack())
    policy = train(jax.random.key(0)).policy
    scores = jaxrl.evaluate(policy, Knapsack(), jax.random.key(1), greedy=True)
    print(f"return {scores.returns.mean():.1f}")
