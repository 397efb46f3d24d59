"""Behaviour cloning: make the actions of a dataset likely."""

import dataclasses
from functools import partial

from jaxtyping import Array, PRNGKeyArray

from jaxrl import extend, feeds
from jaxrl.extend import Role, setting

__all__ = ["Config", "build", "make_train"]

_UNUSED: dict = {"applies": {"algorithm": []}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.OfflineConfig, extend.OptimizerConfig, extend.NetworkConfig):
    """Settings of BC, whose network is SAC's. `docs/settings.md` describes each."""

    algorithm = "bc"

    total_steps: int = 10_000
    hidden_sizes: tuple[int, ...] = (256, 256)
    activation: str = "relu"
    optimizer_eps: float = 1e-8
    max_grad_norm: float = 10.0
    gamma: float = setting(0.99, "It changes nothing, as BC reads no rewards.", **_UNUSED)
    n_step: int = setting(1, "It changes nothing, as BC reads no rewards.", choices=[1])
    squash_actions: bool = setting(
        True, "Squash the Gaussian with tanh, if the actions have bounds.", roles=Role.SHAPES_POLICY
    )


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """BC takes a gradient step on -log_prob of each batch's actions."""
    actor = extend.Imitator(config, context, squashes=config.squash_actions)
    descent = extend.descent(config, context, actor)

    def loss(policy: extend.Policy, batch: feeds.Transitions) -> dict[str, Array]:
        return {"loss": actor.surprise(policy.look(batch.observation).distribution, batch.action)}

    def learn(state: extend.State, batch: feeds.Transitions, key: PRNGKeyArray) -> tuple:
        return descent.step(loss, state, batch)

    feed = feeds.Offline(config, context, recurrent=actor.recurrent)
    return extend.Algorithm(feed, actor, partial(extend.State.init, actor, descent), learn)


make_train = extend.register_algorithm(Config, build)
