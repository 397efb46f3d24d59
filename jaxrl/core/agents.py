"""Several agents in the shape of one, which is all that the runners see.

Agents with the same spaces are a *kind*, and their arrays are stacked. A joint observation has each
kind's under "seen", each agent's reward, termination and truncation under "signals", and perhaps a
global "state". A joint action is a tuple with each kind's. A *team* is the agents of one policy.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxrl.core.errors import ConfigError
from jaxrl.core.records import TimeStep
from jaxrl.core.spaces import Box, Discrete, Nested, Spec

AGENT, STATE = "agent_id", "global_state"  # entries that a team's observation may gain
RETURN_OF = "return/"  # before an agent's name, in a timestep's `info`


class Kind(NamedTuple):
    agents: tuple[str, ...]
    spec: Spec


@dataclasses.dataclass(frozen=True, repr=False)
class JointSpec(Spec):
    kinds: tuple[Kind, ...] = ()

    @classmethod
    def of(cls, kinds: Iterable[Kind], state_size: int = 0) -> Self:
        def stacked(kind: Kind, spaces: PyTree) -> PyTree:
            return jax.tree.map(lambda x: Box((len(kind.agents), *x.shape), x.dtype), spaces)

        kinds = tuple(kinds)
        seen = tuple(stacked(x, x.spec.observation) for x in kinds)
        observation = {"seen": seen, "signals": Box((sum(len(x.agents) for x in kinds), 3))}
        observation |= {"state": Box((state_size,))} if state_size else {}
        action = Nested(tuple(stacked(x, x.spec.action_parts) for x in kinds))
        return cls(observation, action, kinds=kinds)

    def __repr__(self) -> str:
        return " and ".join(f"agents {list(x.agents)} with {x.spec}" for x in self.kinds)

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(name for kind in self.kinds for name in kind.agents)

    @property
    def lead(self) -> Spec:
        return self.kinds[0].spec

    @property
    def state_size(self) -> int:
        return self.observation["state"].size if "state" in self.observation else 0

    @property
    def logged(self) -> tuple[str, ...]:
        return tuple(RETURN_OF + name for name in self.agents)

    def second_side(self, need: str) -> np.ndarray:
        """Which agents are on it: those of the second kind, or else the later half."""
        count = len(self.agents)
        if len(self.kinds) > 2 or (len(self.kinds) == 1 and count % 2):
            raise ConfigError(
                f"{need} needs two sides, which are two kinds of agent or the halves of one kind, "
                f"but env has {self}; leave it out"
            )
        return np.arange(count) >= (len(self.kinds[0].agents) if self.kinds[1:] else count // 2)

    def has_shapes_of(self, other: Spec) -> bool:
        theirs = getattr(other, "kinds", ())
        return [x.agents for x in self.kinds] == [x.agents for x in theirs] and all(
            x.spec.has_shapes_of(y.spec) for x, y in zip(self.kinds, theirs, strict=True)
        )

    def env_action(self, sample: Any) -> Any:
        pairs = zip(self.kinds, sample, strict=True)
        return tuple(jax.vmap(kind.spec.env_action)(x) for kind, x in pairs)

    def admitted(self, action: Any) -> Any:
        pairs = zip(self.kinds, action, strict=True)
        return tuple(jax.vmap(kind.spec.admitted)(x) for kind, x in pairs)


def signals_of(observation: PyTree) -> TimeStep:
    """Of each agent, along the last axis. One is away for as long as its timestep is a `last`."""
    reward, terminated, truncated = (observation["signals"][..., i] for i in range(3))
    return TimeStep(None, reward, False, terminated != 0, truncated != 0)


class Team(NamedTuple):
    """The agents of one policy, and the spaces of that."""

    name: str
    agents: tuple[str, ...]
    spec: Spec
    kind: int
    in_kind: slice
    in_all: slice
    added: tuple[str, ...]  # to what its agents see

    def view(self, observation: PyTree) -> PyTree:
        """Its agents' observations, from one joint observation. A missing state stays out."""
        own = jax.tree.map(lambda x: x[self.in_kind], observation["seen"][self.kind])
        count, more = len(self.agents), {}
        if AGENT in self.added:
            more[AGENT] = jnp.arange(count, dtype=jnp.int32)
        if STATE in self.added and "state" in observation:
            more[STATE] = jnp.broadcast_to(observation["state"], (count, len(observation["state"])))
        return self.joined(own, more)

    def joined(self, own: PyTree, more: dict[str, Any]) -> PyTree:
        if not self.added:
            return own
        return (own if isinstance(own, dict) else {"observation": own}) | more


def teams_of(spec: JointSpec, *, shared: bool, state_size: int = 0) -> tuple[Team, ...]:
    """With a `state_size`, their critics see a global state."""
    teams: list[Team] = []
    for index, (agents, own) in enumerate(spec.kinds):
        size = len(agents) if shared else 1
        more: dict[str, Any] = {AGENT: Discrete(size)} if size > 1 else {}
        more |= {STATE: Box((state_size,))} if state_size else {}
        for key in own.observation if more and isinstance(own.observation, dict) else ():
            if key in more or not isinstance(key, str):
                raise ConfigError(
                    f"env's observation has the key {key!r}, and jaxrl adds {list(more)} to it; "
                    "give that entry another name"
                )
        for start in range(0, len(agents), size):
            members, first = agents[start : start + size], spec.agents.index(agents[start])
            places = slice(start, start + size), slice(first, first + size)
            name = _name(members, [x.name for x in teams])
            team = Team(name, members, own, index, *places, tuple(more))
            seen, hidden = team.joined(own.observation, more), (STATE,) * (STATE in more)
            teams.append(team._replace(spec=Spec(seen, own.action, hidden, spec.reading)))
    return tuple(teams)


def by_kind(teams: Sequence[Team], arrays: Sequence[PyTree]) -> tuple[PyTree, ...]:
    """From each team's stacked arrays to each kind's."""
    pairs = list(zip(teams, arrays, strict=True))
    each = ([x for team, x in pairs if team.kind == kind] for kind in range(teams[-1].kind + 1))
    return tuple(jax.tree.map(lambda *x: jnp.concatenate(x), *parts) for parts in each)


def _name(agents: Sequence[str], taken: list[str]) -> str:
    """What the agents' names share, as a word that suits a file and a checkpoint."""
    stems = {x.rstrip("_-0123456789") for x in agents} if agents[1:] else set(agents)
    name = re.sub(r"\W", "_", stems.pop() if len(stems) == 1 else "") or "agents"
    return f"{name}_{len(taken)}" if name in taken else name
