"""An algorithm for several agents, from one for a single agent.

Each team has an algorithm of its own. To that, each of its agents in each environment is one more
column of the rollout, whose rows are valid while the agent plays.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from jaxrl.core.agents import JointSpec, Team, by_kind, signals_of, teams_of
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.tracing import with_traced
from jaxrl.core.errors import ConfigError
from jaxrl.core.records import Context, TimeStep, Total, Trajectory
from jaxrl.core.spaces import flattened
from jaxrl.feeds.feed import Feed
from jaxrl.feeds.rollouts import Rollouts
from jaxrl.networks.actor_critic import ActorCritic, FeedForward
from jaxrl.networks.attention import Attention
from jaxrl.networks.joint import JointParams, JointPolicy
from jaxrl.networks.policy import encode
from jaxrl.ops.kernels.sparse import select
from jaxrl.ops.kernels.threefry import split_key
from jaxrl.training.learning.actors import Actor
from jaxrl.training.learning.algorithm import Algorithm, build_algorithm
from jaxrl.training.learning.opponents import Opponents, Pool


class State(NamedTuple):
    params: JointParams
    others: dict[str, Any]  # each team's state, without its parameters
    pool: Pool | None


class Carry(NamedTuple):
    teams: dict[str, PyTree]
    was_away: Bool[Array, "agents"]
    is_opponent: Bool[Array, "agents"] | None


class Extras(NamedTuple):
    teams: dict[str, PyTree]
    first: Bool[Array, "agents"]
    is_opponent: Bool[Array, "agents"] | None


def algorithm_for(config: RunConfig, context: Context) -> Algorithm:
    """For an environment with any number of agents."""
    if not isinstance(spec := context.spec, JointSpec):
        return build_algorithm(config, context)
    size = spec.state_size if config.central_critic else 0
    if config.central_critic and not size:
        size = jax.eval_shape(lambda: _all_seen(spec, spec.blank_observation()["seen"])).size
    teams = teams_of(spec, shared=config.share_policy, state_size=size)
    each = [_of_team(config, context, team) for team in teams]
    actor = JointActor(config, spec, teams, [x.actor for x in each])

    def init(key: PRNGKeyArray) -> State:
        keys = jax.random.split(key, len(teams))
        states = {team.name: x.init(k) for team, x, k in zip(teams, each, keys, strict=True)}
        params = JointParams({name: x.params for name, x in states.items()})
        params, pool = actor.opponents.init(params) if actor.opponents else (params, None)
        return State(params, {name: x._replace(params=None) for name, x in states.items()}, pool)

    def learn(state: State, rollout: Trajectory, key: PRNGKeyArray) -> tuple[State, dict[str, Any]]:
        states, metrics, keys = {}, {}, split_key(key, len(teams))
        for team, x, k in zip(teams, each, keys, strict=True):
            own = state.others[team.name]._replace(params=state.params.policies[team.name])
            states[team.name], metrics[team.name] = x.learn(own, actor.rollout_of(team, rollout), k)
        params = state.params._replace(policies={name: x.params for name, x in states.items()})
        params, pool = (
            actor.opponents.step(params, state.pool) if actor.opponents else (params, None)
        )
        others = {name: x._replace(params=None) for name, x in states.items()}
        return State(params, others, pool), _merged(metrics)

    return Algorithm(each[0].feed, actor, init, learn, each[0].sized_by)


class JointActor(Actor):
    def __init__(
        self, config: RunConfig, spec: JointSpec, teams: tuple[Team, ...], actors: list[Any]
    ) -> None:
        self._spec, self._teams, self._pairs = spec, teams, list(zip(teams, actors, strict=True))
        self._adds_state = config.central_critic and not spec.state_size
        self.opponents = Opponents(config, spec) if config.opponent_pool else None
        self.network = getattr(actors[0], "network", None)
        self.recurrent = any(x.recurrent for x in actors)
        self.bytes_per_row = max(x.bytes_per_row * len(team.agents) for team, x in self._pairs)
        self.microbatch_size = max(
            1, min(x.microbatch_size // len(t.agents) for t, x in self._pairs)
        )

    def init_carry(self) -> Carry:
        no = jnp.zeros(len(self._spec.agents), bool)
        each = {t.name: jax.vmap(x.init_carry, axis_size=len(t.agents))() for t, x in self._pairs}
        return Carry(each, no, no if self.opponents else None)

    def act(
        self, params: JointParams, carry: Carry, timestep: TimeStep, key: PRNGKeyArray, step: Array
    ) -> tuple[Any, Carry, Extras]:
        keys, is_opponent = split_key(key, len(carry.was_away) + 1), carry.is_opponent
        if self.opponents and is_opponent is not None:
            is_opponent = jnp.where(timestep.first, self.opponents.seats(keys[-1]), is_opponent)
        actions, carries, extras = [], {}, {}
        for team, actor in self._pairs:
            now, act = (
                self._timestep_of(team, carry, timestep),
                jax.vmap(actor.act, (None, 0, 0, 0, None)),
            )
            given = carry.teams[team.name], now, keys[team.in_all], step * len(team.agents)
            done = act(params.policies[team.name], *given)
            if is_opponent is not None:
                done = select(is_opponent, act(params.opponent, *given), done)
            action, carries[team.name], extras[team.name] = done
            actions.append(action)
        away = signals_of(timestep.observation).last
        after = Carry(carries, away, is_opponent)
        first = timestep.first | carry.was_away
        return by_kind(self._teams, actions), after, Extras(extras, first, is_opponent)

    def observe(self, params: JointParams, trajectory: Trajectory) -> JointParams:
        each = {
            team.name: x.observe(params.policies[team.name], self.rollout_of(team, trajectory))
            for team, x in self._pairs
        }
        return params._replace(policies=each)

    def policy(self, params: JointParams) -> JointPolicy:
        each = [x.policy(params.policies[team.name]) for team, x in self._pairs]
        blanks = tuple(x.replace(params=None) for x in each)
        own = JointParams({t.name: x.params for t, x in zip(self._teams, each, strict=True)})
        return JointPolicy(own, each[0].network, self._spec, teams=self._teams, blanks=blanks)

    def rollout_of(self, team: Team, joint: Trajectory) -> Trajectory:
        """With a column for each agent of each environment."""
        own, last = team.in_all, joint.next_timestep
        seen = self._spec.shaped(joint.observation, joint.valid.shape)
        later = jnp.concatenate([seen["signals"][1:], last.observation["signals"][None]])
        before, after = signals_of(seen), signals_of({"signals": later})
        valid = joint.valid[..., None] & ~before.last
        if joint.extras.is_opponent is not None:
            valid &= ~joint.extras.is_opponent
        terminated = after.terminated | joint.terminated[..., None]
        rows = (
            flattened(jax.vmap(jax.vmap(lambda x: self._view(team, x)))(seen), 3),
            joint.extras.first[..., own],
            jax.tree.map(lambda x: x[:, :, team.in_kind], joint.action[team.kind]),
            joint.extras.teams[team.name],
            *(x[..., own] for x in (after.reward, terminated, valid)),
        )
        ends = (
            joint.start_carry.teams[team.name],
            joint.next_carry.teams[team.name],
            jax.vmap(lambda *x: self._timestep_of(team, *x))(joint.next_carry, last),
        )
        return Trajectory(*_folded(rows, 1), *_folded(ends, 0))

    def _view(self, team: Team, observation: PyTree) -> PyTree:
        if self._adds_state:
            observation = observation | {"state": _all_seen(self._spec, observation["seen"])}
        return team.view(observation)

    def _timestep_of(self, team: Team, carry: Carry, joint: TimeStep) -> TimeStep:
        each = signals_of(joint.observation)._replace(first=joint.first | carry.was_away)
        each = jax.tree.map(lambda x: x[team.in_all], each)
        return each._replace(observation=self._view(team, joint.observation))


def _of_team(config: RunConfig, context: Context, team: Team) -> Algorithm:
    count = len(team.agents)
    sizes = {"num_envs": config.num_envs * count, "total_steps": config.total_steps * count}
    built = build_algorithm(
        with_traced(config, sizes), context._replace(spec=team.spec, team_size=count)
    )
    is_plain = isinstance(built.feed, Rollouts) and type(built.feed).serve is Feed.serve
    if not is_plain or built.actor.interrupts is not None:
        raise refused(config)
    network = getattr(built.actor, "network", None)
    has_one_torso = isinstance(network, ActorCritic) and "critic" not in network.torsos
    if config.central_critic and (has_one_torso or isinstance(network, FeedForward | Attention)):
        fix = "set shared_network = false, with a network that returns features"
        raise ConfigError(
            "central_critic needs a critic with a torso of its own; "
            + (fix if hasattr(config, "shared_network") else "use ppo, or sum_values in pqn")
        )
    return built


def refused(config: RunConfig) -> ConfigError:
    return ConfigError(
        f"env has several agents, and {config.algorithm} can serve only one; use an algorithm that "
        "learns from plain rollouts, such as ppo, a2c, impala or pqn"
    )


def _all_seen(spec: JointSpec, seen: PyTree) -> Array:
    each = [encode(kind.spec, x) for kind, x in zip(spec.kinds, seen, strict=True)]
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(each)], dtype=jnp.float32)


def _folded(tree: PyTree, axis: int) -> PyTree:
    return jax.tree.map(lambda x: lax.collapse(x, axis, axis + 2), tree)


def _merged(each: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """With several teams, the sum of their losses, and each one's metrics after its name."""
    if len(each) == 1:
        return next(iter(each.values()))
    merged = {"loss": sum(x["loss"] for x in each.values())}
    for team, metrics in each.items():
        for name, x in metrics.items():
            if isinstance(x, Total) and x.per not in ("", "episodes"):
                x = Total(x.value, f"{team}/{x.per}")
            merged[f"{team}/{name}"] = x
    return merged
