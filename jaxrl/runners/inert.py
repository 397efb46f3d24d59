"""Settings that a config accepts, but that change nothing in this run."""

from collections.abc import Collection

from jaxrl.core.config_off_policy import AtomsConfig, CriticConfig
from jaxrl.core.config_parts import ActorCriticConfig
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.records import UserObjects
from jaxrl.core.registry import NETWORKS
from jaxrl.core.settings import settings_of
from jaxrl.core.text import plain
from jaxrl.networks.actor_critic import ActorCritic
from jaxrl.networks.torsos import PerImage
from jaxrl.runners.base import Runner

_OF_MLP = ("hidden_sizes", "activation")
_REPLACED = {
    "optimizer": (
        *("learning_rate", "anneal_learning_rate"),
        *("optimizer_eps", "rmsprop_form", "weight_decay"),
    ),
    "network": (
        *(*_OF_MLP, "network_options", "compute_dtype"),
        *("attention_width", "attention_heads", "attention_strides"),
    ),
}


def refuse_inert(runner: Runner, own: UserObjects, varied: Collection[str] = ()) -> None:
    """Refuse such a setting if it is `varied` among runs, or if the user chose its value."""
    reasons = _inert_settings(runner, own, varied)
    for name in (x for x in (*sorted(varied), *runner.config._typed) if x in reasons):
        raise ConfigError(f"{name} has no effect, since {reasons[name]}; leave it out")


def _inert_settings(runner: Runner, own: UserObjects, varied: Collection[str]) -> dict[str, str]:
    """Each, with the reason. One that depends on a `varied` setting may act in another run."""
    config, reasons = runner.config, {}
    for name, declared in (settings := settings_of(type(config))).items():
        for other, values in (declared.applies or {}).items():
            if not hasattr(config, other):
                raise unknown(f"setting, on which {name} depends,", other, settings)
            if getattr(config, other) not in values and other not in varied:
                reasons[name] = f"{other} = {plain(getattr(config, other))}"
    network = "" if "network" in varied else getattr(config, "network", "")
    if network in NETWORKS.built_in:
        reasons["network_options"] = f"network = {network} is built in"
    if network.startswith("nature") and "normed" in getattr(config, "activation", ""):
        reasons.pop("activation", None)
    if isinstance(config, AtomsConfig) and not config.atoms and "num_atoms" not in varied:
        reasons["value_range"] = "num_atoms = 1"
    built = getattr(runner.algorithm.actor, "network", None) if network else None
    if not isinstance(built, ActorCritic | None):
        reasons["shared_network"] = "the network has its own heads"
    elif built and any(isinstance(x, PerImage) for x in built.torsos.values()):
        reasons = {name: x for name, x in reasons.items() if name not in _OF_MLP}
    if built is not None and not hasattr(built, "squashes"):
        reasons["squash_actions"] = reasons["state_dependent_std"] = "the network has its own heads"
    if own.network is not None and isinstance(config, ActorCriticConfig):
        reasons["critic_sizes"] = "you passed your own network"
    for part in own.names:
        reasons |= dict.fromkeys((part, *_REPLACED.get(part, ())), f"you passed your own {part}")
    for name in {"env", "test_env"}.difference(varied):  # which then only name the run
        reasons.pop(name, None)
    if isinstance(config, CriticConfig):  # Its critics always have dense layers of their own.
        reasons.pop("activation", None)
    if getattr(config, "tune_temperature", False):  # by an optimiser of its own
        reasons.pop("learning_rate", None)
    return reasons
