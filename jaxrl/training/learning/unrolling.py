"""Running a policy again over what its actors saw, so that gradients can flow."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import BY_ROW, Packed, Trajectory
from jaxrl.core.spaces import flattened
from jaxrl.networks import modes
from jaxrl.networks.interface import Outputs
from jaxrl.networks.policy import Policy, feedback_of
from jaxrl.ops.masking import masked

_LARGE_OBSERVATION = 10_000


def unroll(policy: Policy, batch: Trajectory, *, bootstrap: bool = False) -> Outputs:
    """The distribution and the value at each of the `[T, B]` observations of `batch`.

    With `bootstrap`, a whole rollout's values have `T + 1` rows. Do not differentiate the last.
    """
    memory, valid, after = batch.start_carry.memory, batch.valid, batch.next_timestep
    if not bootstrap:
        return _apply(policy, memory, _inputs(batch), valid)[1]
    if after is None:
        raise ConfigError("bootstrap needs a whole rollout, and not a minibatch or episodes")

    # An observation is needed to act on, or to bootstrap from. Any other may hold garbage.
    needed = jnp.pad(valid, ((0, 1), (0, 0))) | jnp.pad(valid & ~batch.terminated, ((1, 0), (0, 0)))
    feedback = feedback_of(batch.next_carry.action, after.reward, after.first)
    last = jax.tree.map(lambda x: x[None], (flattened(after.observation, 1), after.first, feedback))
    if sum(x.size for x in jax.tree.leaves(policy.spec.observation)) < _LARGE_OBSERVATION:
        _, outputs = _apply(policy, memory, _join(_inputs(batch), last), needed)
    else:
        # A second pass compiles for longer, but spares the last row's share of the backward one.
        memory, outputs = _apply(policy, memory, _inputs(batch), needed[:-1])
        policy, memory = lax.stop_gradient((policy, memory))
        outputs = _join(outputs, _apply(policy, memory, last, needed[-1:])[1])
    return Outputs(jax.tree.map(lambda x: x[:-1], outputs.distribution), outputs.value)


def backpropagate(
    measure: Callable[..., tuple[Array, Packed]],
    policy: Policy,
    episodes: Trajectory,
    rows: PyTree,
    length: int,
    env: Int[Array, ""],
) -> tuple[PyTree, Packed]:
    """One episode's gradient of `measure(outputs, chunk, *rows)`, and the sums of its terms.

    Each chunk is run again from the memory that its actor had, and hands the gradient of that
    memory to the chunk before. Only one chunk's activations are ever held.
    """
    memories = episodes.chunk_carries.memory

    @partial(jax.jit, inline=True)  # traced once, for its shapes and for the loop
    def pull_back(index: Array, memory_gradient: PyTree) -> tuple[PyTree, PyTree]:
        def cut(x: Array) -> Array:
            start = (index * length, env, *[0] * (x.ndim - 2))
            return lax.dynamic_slice(x, jnp.array(start), (length, 1, *x.shape[2:]))

        def forward(weights: PyTree, memory: PyTree) -> tuple[Array, Packed]:
            chunk, others = jax.tree.map(cut, (Trajectory(*episodes[:BY_ROW]), rows))
            now = Policy(policy.params._replace(weights=weights), policy.network, policy.spec)
            # Devices have episodes of different lengths, and so can share no batch statistics.
            with modes.learning(weights=weights, salt=index * episodes.valid.shape[1] + env):
                after, outputs = _apply(now, memory, _inputs(chunk), chunk.valid)
            total, sums = measure(outputs, chunk, *others)
            # The later chunks' loss, to first order in this one's last memory.
            later = jax.tree.map(lambda x, slope: (x * slope).sum(), after, memory_gradient)
            return sum(jax.tree.leaves(later), total), sums

        memory = jax.tree.map(lambda x: x[env, index][None], memories)
        differentiate = jax.grad(forward, (0, 1), has_aux=True, allow_int=True)
        gradients, sums = differentiate(policy.params.weights, memory)
        return (gradients[0], sums), jax.tree.map(_as_float, gradients[1])

    def step_back(done: Array, loop: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        totals, memory_gradient = pull_back(count - 1 - done, loop[1])
        return jax.tree.map(jnp.add, loop[0], totals), memory_gradient

    count = (episodes.valid[:, env].sum() + length - 1) // length
    nothing = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[2:]), jnp.float32), memories)
    totals = jax.tree.map(jnp.zeros_like, jax.eval_shape(pull_back, count, nothing)[0])
    return lax.fori_loop(0, count, step_back, (totals, nothing))[0]


def _inputs(batch: Trajectory) -> PyTree:
    return batch.observation, batch.first, batch.extras.feedback


def _apply(policy: Policy, memory: PyTree, inputs: PyTree, needed: Array) -> tuple[PyTree, Outputs]:
    observation, first, feedback = inputs
    with modes.learning(valid=needed):
        return policy.apply(memory, masked(observation, needed), first, masked(feedback, needed))


def _join(*parts: PyTree) -> PyTree:
    return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)


def _as_float(gradient: Array) -> Array:
    """A counter in a network's memory has no gradient."""
    is_none = gradient.dtype == jax.dtypes.float0
    return jnp.zeros(gradient.shape, jnp.float32) if is_none else gradient.astype(jnp.float32)
