"""From settings, or a user's module, to a checked `Network`."""

import inspect
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs
from jaxtyping import PRNGKeyArray, PyTree

from jaxrl.core.config.parts import NetworkConfig, TorsoConfig
from jaxrl.core.errors import ConfigError, blaming, brief, one_line
from jaxrl.core.registry import NETWORKS
from jaxrl.core.spaces import Box, Codes, Spec
from jaxrl.networks import modes, torsos
from jaxrl.networks.actor_critic import ActorCritic, FeedForward
from jaxrl.networks.attention import Attention, as_images
from jaxrl.networks.heads import form_of
from jaxrl.networks.interface import Inputs, Network
from jaxrl.networks.mazes import MazeCNN
from jaxrl.networks.policy import Policy, encode, inputs_of
from jaxrl.networks.surroundings import MazeMLP
from jaxrl.ops.kernels.forms import forced

_FORMS = "return features [N, F] or a pair (logits or mean [N, A], value [N])"

_SMALLEST_IMAGE = {"minatar_cnn": 3, "nature_cnn": 36, "nature_convolutions": 36, "impala_cnn": 1}
_PROBE_ROWS = 211  # a prime, which tells the arrays that grow with the batch from weights


def build_network(
    config: TorsoConfig, spec: Spec, module: Any, *, shared: bool, **heads: nn.Module | None
) -> Network:
    """The network of `config`, around the user's `module` if there is one.

    Unless `shared`, actor and critic each get a torso. `heads` are those of `outputs_of`.
    """
    if module is not None:
        network = _from_module(config, spec, module, shared)
    elif config.network in NETWORKS.added:
        with blaming(f"network {config.network!r}"):
            module = NETWORKS.added[config.network](spec, **config.network_options)
            network = _from_module(config, spec, module, shared)
    elif config.network == "attention":
        network = _attention(config, spec)
    else:
        widths = [config.hidden_sizes, getattr(config, "critic_sizes", ()) or config.hidden_sizes]
        network = _around_torso(
            config, spec, [_named_torso(config, spec, x) for x in widths], shared
        )
    if all(head is None for head in heads.values()):
        return network
    if not isinstance(network, ActorCritic | Attention):
        raise ConfigError(
            f"network has its own heads, but {config.algorithm} adds another; make it return "
            "features [N, F]"
        )
    return network.clone(**{name: as_linen(x, name) for name, x in heads.items()})


def as_linen(module: Any, name: str) -> Any:
    """A linen module, an NNX one or a function of `rngs` that builds one, or no head."""
    if isinstance(module, nn.Module) or (module is None and name != "network"):
        return module
    kind = type(getattr(module, "func", module))  # NNX's classes hide their signatures.
    is_nnx = any(base.__module__.startswith("flax.nnx") for base in kind.__mro__)
    if not (is_nnx or (callable(module) and "rngs" in inspect.signature(module).parameters)):
        raise ConfigError(
            f"{name} is {brief(module)}, but must be an instance of flax.linen.Module or of "
            "flax.nnx.Module; built-in networks are named in the config"
        )
    from jaxrl.networks.nnx import adapted  # which is slow to import

    with blaming(name):
        return adapted(module)


def _from_module(config: TorsoConfig, spec: Spec, module: Any, shared: bool) -> Network:
    module = as_linen(module, "network")
    if config.compute_dtype != "float32":
        raise ConfigError(
            "compute_dtype applies to built-in networks only; leave it out, and give your own "
            "network its dtype"
        )
    network = module if isinstance(module, Network) else _adapt(config, spec, module, shared)
    if (core := _core_of(config)[0]) != "none" and not isinstance(network, ActorCritic):
        raise ConfigError(
            f"recurrent = {core!r} adds a core between torso and heads, but this "
            "network has its own heads; make it return features, or set recurrent = 'none'"
        )
    _check_outputs(network, spec)
    return network


def activation_bytes(network: Network, spec: Spec) -> int:
    """Roughly what a gradient step holds for each row, by the sizes of the network's products."""

    def outputs(rows: int) -> Any:
        arguments = _blank_arguments(network, spec, 1, rows)
        return modes.init(network, jax.random.key(0), *arguments)[0]

    def products(jaxpr: Any) -> int:
        own = sum(
            x.aval.size * x.aval.dtype.itemsize
            for equation in jaxpr.eqns
            if equation.primitive.name in ("dot_general", "conv_general_dilated")
            for x in (*equation.invars, *equation.outvars)
            if x.aval.size % _PROBE_ROWS == 0
        )
        return own + sum(map(products, subjaxprs(jaxpr)))

    with forced("plain"):
        return products(jax.make_jaxpr(outputs, 0)(_PROBE_ROWS).jaxpr) // _PROBE_ROWS


def _attention(config: TorsoConfig, spec: Spec) -> Network:
    if not isinstance(config, NetworkConfig):
        raise ConfigError(
            f"network = 'attention' has a memory, which {config.algorithm} cannot learn; use a "
            "CNN, or have its Config subclass extend.NetworkConfig"
        )
    if not isinstance(spec.observation, Box) or len(spec.observation.shape) not in (2, 3):
        raise ConfigError(
            "network = 'attention' needs frames, as [height, width] or with channels first or "
            f"last, but this environment gives {spec.observation}; use network = 'mlp'"
        )
    if config.recurrent != "none":
        raise ConfigError(
            f"recurrent = {config.recurrent!r}, but network = 'attention' has its own LSTMs; set "
            "recurrent = 'none'"
        )
    height, width = jax.eval_shape(lambda: as_images(spec.blank_observation(1))).shape[1:3]
    strides = config.attention_strides
    if min(height, width) < (least := 2 * math.prod(strides)):
        raise ConfigError(
            f"network = 'attention' with attention_strides = {list(strides)} needs frames of at "
            f"least {least}x{least}, but they are {height}x{width}; use larger frames or smaller "
            "strides, such as [1, 1]"
        )
    sizes = (config.attention_width, config.attention_heads, strides)
    return Attention((height, width), spec.action, *sizes, config.compute_dtype)


def _named_torso(config: TorsoConfig, spec: Spec, widths: tuple[int, ...]) -> nn.Module:
    name, dtype = config.network, config.compute_dtype
    activation = torsos.activation_named(config.activation)
    if name == "mlp":
        return torsos.MLP(widths, activation, dtype=dtype)
    if name in ("maze_cnn", "maze_mlp"):
        spaces = spec.observation if isinstance(spec.observation, dict) else {}
        if not all(isinstance(spaces.get(part), Codes) for part in ("grid", "carried")):
            raise ConfigError(
                f"network = {name!r} needs a grid: or minigrid: maze, but this environment gives "
                f"{spec.observation}; use network = 'mlp'"
            )
        return (MazeCNN if name == "maze_cnn" else MazeMLP)(widths, dtype=dtype)
    cnn: nn.Module = torsos.ImpalaCNN(dtype=dtype)
    if name.startswith("nature"):
        features, is_normed = 512 * (name == "nature_cnn"), config.activation.startswith("normed")
        cnn = torsos.NatureCNN(features, dtype, activation=activation if is_normed else nn.relu)
    if name == "minatar_cnn":
        cnn = torsos.MinAtarCNN(widths, activation, dtype=dtype)
    seen = jax.eval_shape(lambda: encode(spec, spec.blank_observation(1)))
    images = tuple(i for i, x in enumerate(jax.tree.leaves(seen)) if _is_image_for(name, x))
    if not images:
        least = _SMALLEST_IMAGE[name]
        raise ConfigError(
            f"network = {name!r} needs [height, width, channels] observations of at least "
            f"{least}x{least}, but this environment gives {spec.observation}; use network = 'mlp'"
        )
    if getattr(seen, "ndim", 0) == 4:
        return cnn
    return torsos.PerImage(cnn, torsos.MLP(widths, activation, dtype=dtype), images)


def _is_image_for(network: str, batch: Any) -> bool:
    """Three axes are an image whatever they hold. Two or four are one if they hold pixels."""
    if not (batch.ndim == 4 or (batch.ndim in (3, 5) and batch.dtype == jnp.uint8)):
        return False
    batch = jax.eval_shape(torsos.with_channels, batch)
    shape = (
        batch if network == "minatar_cnn" else jax.eval_shape(torsos.channels_last, batch)
    ).shape
    return min(shape[1:3]) >= _SMALLEST_IMAGE[network]


def _around_torso(config: TorsoConfig, spec: Spec, pair: list[nn.Module], shared: bool) -> Network:
    names = ["shared"] if shared else ["actor", "critic"]
    copies = (torso.clone(_deep_clone=True, _reset_names=True) for torso in pair)
    return ActorCritic(dict(zip(names, copies, strict=False)), spec.action, *_core_of(config))


def _core_of(config: TorsoConfig) -> tuple[str, int]:
    has_core = isinstance(config, NetworkConfig)
    return (config.recurrent, config.recurrent_size) if has_core else ("none", 0)  # type: ignore[attr-defined]


def _adapt(config: TorsoConfig, spec: Spec, module: nn.Module, shared: bool) -> Network:
    """Tell a torso from a whole agent by what it returns."""
    output = _trace(module, spec, lambda: (encode(spec, spec.blank_observation(2)),))
    if isinstance(output, tuple | list) and len(output) == 2:
        return FeedForward(module, spec.action)
    if len(getattr(output, "shape", ())) == 2 and output.shape[0] == 2:
        return _around_torso(config, spec, [module, module], shared)
    raise ConfigError(f"network gives {_shapes(output)} for N = 2 observations, but must {_FORMS}")


def _check_outputs(network: Network, spec: Spec) -> None:
    _, (distribution, value) = _trace(network, spec, lambda: _blank_arguments(network, spec, 2, 3))
    wanted, shape = form_of(spec.action)
    if (
        not isinstance(distribution, wanted)
        or distribution[0].shape != (2, 3, *shape)
        or value.shape != (2, 3)
    ):
        raise ConfigError(
            f"network gives {_shapes(distribution)} and values {_shapes(value)} for 2 steps of 3 "
            f"environments, but must give a {wanted.__name__} over A = "
            f"{' x '.join(map(str, shape))} and one value per observation; resize its heads"
        )


def init_weights(network: Network, spec: Spec, key: PRNGKeyArray) -> PyTree:
    """The first weights of a `Network` for these spaces."""
    return modes.init(network, key, *_blank_arguments(network, spec, 1, 1))[1]


def check_params(policy: Policy) -> None:
    """Refuse the stacked policies of a mapped run, which would fail deep inside Flax."""
    if not isinstance(policy, Policy):
        raise ConfigError(f"policy is a {type(policy).__name__}; pass result.policy")
    actor = policy.acting
    like = jax.eval_shape(lambda: init_weights(actor.network, actor.spec, jax.random.key(0)))
    if _shapes(like) != _shapes(actor.params.weights):
        raise ConfigError(
            "policy holds the weights of several runs; map over them with jax.vmap, or pick one "
            "with jax.tree.map(lambda x: x[0], policy)"
        )


def _blank_arguments(network: Network, spec: Spec, steps: int, envs: int) -> tuple[PyTree, Inputs]:
    """A carry and inputs to initialise `network` on."""
    carry = jax.vmap(network.initial_carry, axis_size=envs)()
    observation = encode(spec, spec.blank_observation(steps, envs), None, network)
    size = spec.action.size + 1
    feedback = jnp.zeros((steps, envs, size), jnp.float32) if network.takes_feedback else None
    return carry, inputs_of(spec, observation, jnp.ones((steps, envs), bool), feedback)


def _trace(module: nn.Module, spec: Spec, arguments: Any) -> Any:
    """The shapes that `module` returns, found without compiling."""

    def acting() -> Any:
        weights = modes.init(module, jax.random.key(0), *arguments())[1]
        return modes.apply(module, weights, *arguments(), now=None)

    try:
        return jax.eval_shape(acting)
    except ConfigError:
        raise
    except Exception as error:
        if "dropout" in one_line(error).lower():
            raise ConfigError(
                "network draws dropout's random numbers when it acts; give its __call__ an "
                "argument `train`, and draw them only if that is true"
            ) from error
        raise ConfigError(
            f"network fails on a batch of observations {spec.observation} ({one_line(error)}); "
            f"it must take that batch and {_FORMS}"
        ) from error


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)
