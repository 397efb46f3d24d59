"""The policies of several agents, as one."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxrl.core.agents import AGENT, Team, by_kind, signals_of
from jaxrl.core.errors import ConfigError
from jaxrl.networks.policy import Policy
from jaxrl.ops.kernels.sparse import select
from jaxrl.ops.kernels.threefry import split_key


class JointParams(NamedTuple):
    policies: dict[str, Any]  # the parameters of each
    opponent: Any = None  # earlier ones, in self-play


@struct.dataclass
class JointPolicy(Policy):
    """The policy of a run with several agents. Its `network` is the first agent's."""

    params: Any
    teams: tuple[Team, ...] = struct.field(pytree_node=False, kw_only=True)
    # Each team's policy, without its parameters.
    blanks: tuple[Policy, ...] = struct.field(pytree_node=False, kw_only=True)

    @property
    def policies(self) -> dict[str, Policy]:
        """A `Policy` for one agent at a time, under a name that its agents' names share.

        One that plays several takes a dict, in which `agent_id` is an index into its `agents`.
        """
        return {
            team.name: dataclasses.replace(blank, params=self.params.policies[team.name])
            for team, blank in zip(self.teams, self.blanks, strict=True)
        }

    @property
    def agents(self) -> dict[str, tuple[str, ...]]:
        """Whom each of the `policies` plays."""
        return {team.name: team.agents for team in self.teams}

    @property
    def acting(self) -> Policy:
        return self.policies[self.teams[0].name].acting

    def initial_carry(self) -> PyTree:
        """The memories to start each episode with."""
        pairs = zip(self.teams, self.policies.values(), strict=True)
        return {t.name: jax.vmap(x.initial_carry, axis_size=len(t.agents))() for t, x in pairs}

    def act(
        self,
        observation: Mapping[Any, PyTree],
        carry: PyTree,
        key: PRNGKeyArray,
        *,
        greedy: bool = False,
        reward: Any = 0.0,
    ) -> tuple[dict[Any, Any], PyTree]:
        """An action for each agent in the dict `observation`. Any other forgets what it saw."""
        known = [agent for team in self.teams for agent in team.agents]
        if not isinstance(observation, Mapping) or set(map(str, observation)) - set(known):
            raise ConfigError(f"observation must be a dict by agent, of which there are {known}")
        actions, after, keys = {}, self.initial_carry(), split_key(key, len(known))
        for agent, own in observation.items():
            (team,) = (x for x in self.teams if str(agent) in x.agents)
            index = team.agents.index(str(agent))
            seen = team.joined(own, {AGENT: index} if AGENT in team.added else {})
            actions[agent], memory = self.policies[team.name].act(
                seen,
                jax.tree.map(lambda x, i=index: x[i], carry[team.name]),
                keys[known.index(str(agent))],
                greedy=greedy,
                reward=reward[agent] if isinstance(reward, Mapping) else reward,
            )
            after[team.name] = jax.tree.map(
                lambda x, y, i=index: x.at[i].set(y), after[team.name], memory
            )
        return actions, after

    def value(self, observation: PyTree, carry: PyTree, *, reward: Any = 0.0) -> Array:
        raise ConfigError(
            f"this policy plays several agents; ask one of policy.policies: {list(self.policies)}"
        )

    def _respond(
        self, observation: PyTree, carry: PyTree, key: PRNGKeyArray, greedy: bool, reward: Any
    ) -> tuple[Any, PyTree]:
        now, blank = signals_of(observation), self.initial_carry()
        keys, actions, after = split_key(key, len(now.reward)), [], {}
        for team, policy in zip(self.teams, self.policies.values(), strict=True):
            own, respond = team.in_all, jax.vmap(policy._respond, (0, 0, 0, None, 0))
            action, memory = respond(
                team.view(observation), carry[team.name], keys[own], greedy, now.reward[own]
            )
            after[team.name] = select(now.last[own], blank[team.name], memory)
            actions.append(action)
        return by_kind(self.teams, actions), after


@struct.dataclass
class Duel(Policy):
    """`params` are two joint policies, of which the second plays the second side."""

    params: Any

    def initial_carry(self) -> PyTree:
        return tuple(x.initial_carry() for x in self.params)

    def _respond(
        self, observation: PyTree, carry: PyTree, key: PRNGKeyArray, greedy: bool, reward: Any
    ) -> tuple[Any, PyTree]:
        pairs, spec = zip(self.params, carry, strict=True), self.params[0].spec
        actions, after = zip(
            *(p._respond(observation, c, key, greedy, 0) for p, c in pairs), strict=True
        )
        ends = np.cumsum([len(x.agents) for x in spec.kinds])[:-1]
        is_first = np.split(~spec.second_side("a match"), ends)
        return tuple(map(select, is_first, *actions)), after
