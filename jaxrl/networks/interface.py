"""The one interface that every network has, recurrent or not."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
from jaxtyping import Array, Bool, Float, PyTree

from jaxrl.ops.distributions import Distribution


class Inputs(NamedTuple):
    """`T` steps of `B` environments. Read it by field: more may be added."""

    observation: PyTree  # [T, B, ...]
    first: Bool[Array, "T B"]  # forget the carry before this observation
    # With `takes_feedback`: the previous action (one-hot if discrete), and last the reward for it.
    feedback: Float[Array, "T B F"] | None = None
    # For a critic, the whole of an observation whose privileged vectors are empty in `observation`.
    privileged: PyTree = None


class Outputs(NamedTuple):
    """What a network gives for each observation."""

    distribution: Distribution  # with batch axes [T, B]
    value: Float[Array, "T B"]


class Network(nn.Module):
    """An actor and a critic. Acting is the case `T = B = 1`."""

    takes_feedback: ClassVar[bool] = False
    _has_own_heads: ClassVar[bool] = True

    @nn.nowrap
    def initial_carry(self) -> PyTree:
        """One environment's memory at the start of an episode. Empty if there is none."""
        return ()

    def __call__(self, carry: PyTree, inputs: Inputs) -> tuple[PyTree, Outputs]:
        """Run over `T` steps from `carry`, of shape `[B, ...]`, and return the carry after."""
        raise NotImplementedError
