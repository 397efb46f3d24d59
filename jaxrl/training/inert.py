"""Settings that a config accepts, but that change nothing in this run."""

from collections.abc import Collection
from typing import Any

from jaxrl.core.config.off_policy import ReplayConfig
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import Role, settings_of, with_role
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.text import plain
from jaxrl.networks.actor_critic import ActorCritic
from jaxrl.networks.torsos import NatureCNN, PerImage
from jaxrl.training.learning.actors import Actor
from jaxrl.training.learning.joint import JointActor

_REPLACED = {"network": Role.OF_NETWORK, "optimizer": Role.OF_OPTIMIZER}


def refuse_inert(
    config: RunConfig, actor: Actor, own: Collection[str], varied: Collection[str] = ()
) -> None:
    """Refuse such a setting if it is `varied` among runs, or if the user chose its value.

    `own` names the objects that the user passed.
    """
    reasons = _declared(config, varied)
    if "network" not in varied:
        reasons = _given_network(reasons, config, getattr(actor, "network", None))
    if "recurrent" not in varied and not actor.recurrent and isinstance(config, ReplayConfig):
        reasons |= dict.fromkeys(("sequence_length", "burn_in"), "the network has no memory")
    if isinstance(config, ReplayConfig) and not (config.dataset or "dataset" in {*own, *varied}):
        reasons["demonstrations"] = "there is no dataset"
    if not isinstance(actor, JointActor):
        reasons |= dict.fromkeys(with_role(type(config), Role.OF_AGENTS), "env has one agent")
    elif not config.opponent_pool and "opponent_pool" not in varied:
        reasons["opponent_share"] = "opponent_pool = 0"
    if "critic" in own:
        reasons["critic_sizes"] = "you passed your own critic"
    for part in own:
        # Beside the user's own env, the setting `env` may still name the run.
        replaced = (
            with_role(type(config), _REPLACED[part]) if part in _REPLACED else {part} & {*varied}
        )
        for name in replaced:
            if not getattr(config, settings_of(type(config))[name].kept_if, False):
                reasons[name] = f"you passed your own {part}"
    for name in (x for x in (*sorted(varied), *config._typed) if x in reasons):
        raise ConfigError(f"{name} has no effect, since {reasons[name]}; leave it out")


def _declared(config: RunConfig, varied: Collection[str]) -> dict[str, str]:
    """Each, with the reason. One that depends on a `varied` setting may act in another run."""
    reasons = {}
    for name, declared in (settings := settings_of(type(config))).items():
        for other, values in (declared.applies or {}).items():
            if not hasattr(config, other):
                raise unknown(f"setting, on which {name} depends,", other, settings)
            if getattr(config, other) not in values and other not in varied:
                reasons[name] = f"{other} = {plain(getattr(config, other))}"
    return reasons


def _given_network(reasons: dict[str, str], config: Any, network: Any) -> dict[str, str]:
    """The spaces and the user's modules decide some of a network, which no declaration can know."""
    if network is None:
        return reasons
    torsos = network.torsos.values() if isinstance(network, ActorCritic) else ()
    read = {"hidden_sizes", "activation"} if any(isinstance(x, PerImage) for x in torsos) else set()
    if any(isinstance(x, NatureCNN) for x in torsos) and config.activation.startswith("normed"):
        read.add("activation")
    unread = ["shared_network"] * (not torsos)
    unread += ["squash_actions", "state_dependent_std"] * network._has_own_heads
    kept = {name: x for name, x in reasons.items() if name not in read}
    return kept | dict.fromkeys(unread, "the network has its own heads")
