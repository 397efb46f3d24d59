"""What the baselines share that are written as nested scans, in PureJaxRL's manner.

They run on the same JAX and gymnax as jaxrl, keep nothing that they do not learn from, and have no
statistics to log.
"""

from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import EPISODES, finish, learning_steps, peak_mib, read_job, timed
from jax import lax

settings, seeds = read_job()


class Agents:
    """A JaxMARL environment as a gymnax one, with a row for each agent, which is told who it is."""

    def __init__(self, name: str) -> None:
        import jaxmarl

        self.env = jaxmarl.make(name)
        self.num_agents, self.max_steps_in_episode = self.env.num_agents, self.env.max_steps + 1
        self.num_actions = self.env.action_space(self.env.agents[0]).n

    def reset(self, key: jax.Array, params: Any) -> Any:
        seen, state = self.env.reset(key)
        return self._with_ids(seen), state

    def step(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Any:
        actions = dict(zip(self.env.agents, action, strict=True))
        seen, state, rewards, dones, _ = self.env.step(key, state, actions)
        return self._with_ids(seen), state, self._rows(rewards), self._rows(dones), False, None

    def _rows(self, each: dict[str, jax.Array]) -> jax.Array:
        return jnp.stack([each[agent] for agent in self.env.agents])

    def _with_ids(self, seen: dict[str, jax.Array]) -> jax.Array:
        return jnp.concatenate([self._rows(seen), jnp.eye(self.num_agents)], 1)


_, has_prefix, name = settings["env"].partition("jaxmarl:")
env, env_params = [Agents(name)] * 2 if has_prefix else gymnax.make(settings["env"])
AGENTS = getattr(env, "num_agents", 1)
ENVS, LENGTH = settings["num_envs"] * AGENTS, settings["rollout_length"]  # Each agent counts.
UPDATES = settings["total_steps"] * AGENTS // (ENVS * LENGTH)

Now = tuple[jax.Array, Any]  # each environment's observation and state


def start(key: jax.Array, count: int) -> Now:
    keys = jax.random.split(key, count // AGENTS)
    observation, state = jax.vmap(env.reset, (0, None))(keys, env_params)
    return observation.reshape(count, -1), state


def play(act: Callable, now: Now, key: jax.Array, length: int) -> Any:
    """`act(observation, key)` gives an action and what to keep. Rewards and ends are kept too."""

    def step(now: Now, key: jax.Array) -> Any:
        observation, state = now
        keys = jax.random.split(key, len(observation) // AGENTS + 1)
        action, kept = act(observation, keys[0])
        action = action.reshape(-1, AGENTS) if AGENTS > 1 else action
        after, state, reward, terminated, truncated, _ = jax.vmap(env.step, (0, 0, 0, None))(
            keys[1:], state, action, env_params
        )
        ends = terminated.ravel() | truncated.repeat(AGENTS)
        return (after.reshape(observation.shape), state), (kept, reward.ravel(), ends)

    return lax.scan(step, now, jax.random.split(key, length))


def picked(table: jax.Array, action: jax.Array) -> jax.Array:
    return (table * jax.nn.one_hot(action, env.num_actions)).sum(-1)


def annealed_adam() -> optax.GradientTransformation:
    assert settings["anneal_learning_rate"]
    steps = UPDATES * settings["num_epochs"] * settings["num_minibatches"]
    rate = optax.linear_schedule(settings["learning_rate"], 0, steps)
    return optax.chain(
        optax.clip_by_global_norm(settings["max_grad_norm"]),
        optax.adam(rate, eps=settings["optimizer_eps"]),
    )


def descend(optimizer: optax.GradientTransformation, learner: Any, gradients: Any) -> Any:
    """A learner is a pair of weights and their optimiser's state."""
    changes, optimizer_state = optimizer.update(gradients, learner[1])
    return optax.apply_updates(learner[0], changes), optimizer_state


def epochs(loss: Callable, learner: Any, batch: Any, key: jax.Array) -> Any:
    batch = jax.tree.map(lambda x: lax.collapse(x, 0, 2), batch)

    def step(learner: Any, chosen: jax.Array) -> Any:
        gradients = jax.grad(loss)(learner[0], *jax.tree.map(lambda x: x[chosen], batch))
        return descend(annealed_adam(), learner, gradients), None

    def epoch(learner: Any, key: jax.Array) -> Any:
        order = jax.random.permutation(key, ENVS * LENGTH)
        return lax.scan(step, learner, order.reshape(settings["num_minibatches"], -1))

    return lax.scan(epoch, learner, jax.random.split(key, settings["num_epochs"]))[0]


def measure(train: Callable, act: Callable) -> None:
    """Time `train(key)`, and score the weights that it gives with `act(weights, ...)`."""

    def score(weights: Any) -> jax.Array:
        start_key, key = jax.random.split(jax.random.key(2**31))
        now, length = start(start_key, EPISODES * AGENTS), env_params.max_steps_in_episode
        _, (_, rewards, ends) = play(lambda *given: act(weights, *given), now, key, length)
        return (rewards * (jnp.cumsum(ends, 0) - ends == 0)).sum(0).mean()

    keys = jax.vmap(jax.random.key)(np.array(seeds))
    argument, each = (keys, jax.vmap) if len(seeds) > 1 else (keys[0], lambda function: function)
    program, compile_seconds = timed(lambda: jax.jit(each(train)).lower(argument).compile())
    jax.block_until_ready(program(argument))
    weights, seconds = timed(lambda: jax.block_until_ready(program(argument)))
    finish(
        ["jax", "flax", "optax", "gymnax"],
        device=jax.devices()[0].device_kind,
        compile_seconds=compile_seconds,
        steps_per_second=learning_steps(settings) * len(seeds) / seconds,
        peak_mib=peak_mib(),
        returns=np.ravel(jax.jit(each(score))(weights)).tolist(),
    )
