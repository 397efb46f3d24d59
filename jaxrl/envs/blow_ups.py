"""Steps on which a simulator gives a reward or an observation that is not finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxrl.core.records import UNENDED, TimeStep


def is_finite(tree: PyTree) -> bool:
    """Outside a program. A device's arrays stay there."""
    floats = (x for x in jax.tree.leaves(tree) if x.dtype.kind == "f")
    return all((jnp if isinstance(x, jax.Array) else np).isfinite(x).all() for x in floats)


def _finite_rows(tree: PyTree, like: Any, xp: Any) -> Any:
    """For arrays whose leading axes are those of `like`. `xp` is jax.numpy or numpy."""
    rows = xp.ones_like(like, bool)
    for x in (x for x in jax.tree.leaves(tree) if jax.dtypes.issubdtype(x.dtype, np.floating)):
        rows = rows & xp.isfinite(x).reshape(*like.shape, -1).all(-1)
    return rows


def screened(now: TimeStep, action: PyTree, xp: Any) -> TimeStep:
    """An episode that ended by blowing up gets a blank timestep that is both `first` and `last`.

    No valid row leads to a first timestep or from a last one, so nothing learns from it. An action
    that is not finite is the policy's fault, and what follows from it is left to reach the loss.
    """

    def where(rows: Any, value: Any, tree: PyTree) -> PyTree:
        def pick(x: Any) -> Any:
            shaped = rows.reshape(rows.shape + (1,) * (x.ndim - rows.ndim))
            return xp.where(shaped, xp.asarray(value, x.dtype), x)

        return jax.tree.map(pick, tree)

    paid = (now.reward, now.score)
    is_bad = ~_finite_rows((now.observation, paid), now.last, xp) & _finite_rows(
        action, now.last, xp
    )
    observation, paid = where(is_bad & now.last, 0, (now.observation, paid))
    reward, score = where(is_bad & ~now.last, UNENDED, paid)
    first = now.first | (is_bad & now.last)
    return now._replace(observation=observation, reward=reward, score=score, first=first)
