"""`init_from`: a new run that starts with what another run, or a policy, has learned."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.config.off_policy import CriticConfig
from jaxrl.core.config.settings import Role, checked, with_role
from jaxrl.core.errors import ConfigError
from jaxrl.core.fingerprints import fingerprint
from jaxrl.core.spaces import Spec
from jaxrl.networks.building import check_params
from jaxrl.networks.heads import can_squash
from jaxrl.networks.policy import Policy
from jaxrl.networks.values import BoundedHead
from jaxrl.runs.loading import read_checkpoint
from jaxrl.runs.store.arrays import Arrays, flatten
from jaxrl.runs.store.folder import read_run
from jaxrl.runs.store.paths import as_folder
from jaxrl.training.learning.parts import by_role, check_parts, is_within, part_of
from jaxrl.training.runners.base import LEARNER, Runner

_WEIGHTS = "params.weights."
_OF_VALUES = ("critic", "value_head", "reward_unit")
_MEANS = ("policy_head.", "head.actions.")  # whose first rows give a squashed Gaussian's mean


class Start(NamedTuple):
    source: Path | Policy
    checkpoint: str | int
    parts: tuple[str, ...]

    @classmethod
    def of(cls, source: Any, checkpoint: Any, parts: Any) -> Self | None:
        """From `init_from`, `init_checkpoint` and `init_parts`."""
        parts = checked("init_parts", parts, tuple, items=(str, ...))
        if source is None and parts:
            raise ConfigError("init_parts names parts of init_from; give that too")
        if (source is None or isinstance(source, Policy)) and checkpoint != "latest":
            raise ConfigError("init_checkpoint is one of a run's; give that run as init_from")
        if isinstance(source, Policy):
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(source)):
                raise ConfigError(
                    "init_from is a traced policy; call make_train outside jit and vmap"
                )
            check_params(source)
        elif source is not None:
            source = as_folder(source, "init_from")
        return None if source is None else cls(source, checkpoint, parts)

    @property
    def names(self) -> tuple[str, str]:
        """For a run's record: the source, and what is taken of it."""
        taken = " ".join(
            map(str, [self.checkpoint] * (self.checkpoint != "latest") + [*self.parts])
        )
        if isinstance(self.source, Policy):
            return f"policy://{fingerprint(jax.tree.leaves(self.source.params))[-8:]}", taken
        return str(self.source.resolve()), taken


class _Source(NamedTuple):
    arrays: Arrays  # by their paths in its learner
    algorithm: str
    squashes: bool


def inheritance(start: Start, runner: Runner) -> Arrays:
    """The arrays of this run's learner that it takes over. Optimisers and counters begin again."""
    like = runner.like.learner
    check_parts("init_parts", start.parts, like.params)
    try:
        read = _of_policy if isinstance(start.source, Policy) else _of_run
        taken = _matched(read(start, runner), start.parts, runner)
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from error.__cause__
    weights = {n.removeprefix(_WEIGHTS): x for n, x in taken.items() if n.startswith(_WEIGHTS)}
    copies = {f"{target}.{n}": x for target in _targets(runner) for n, x in weights.items()}
    return {f"{LEARNER}.{name}": x for name, x in (copies | taken).items()}


def _of_run(start: Start, runner: Runner) -> _Source:
    folder: Any = start.source
    (old, info), config, spec = read_run(folder), runner.config, runner.context.spec
    shared = with_role(type(old), Role.SHAPES_POLICY) & vars(config).keys() - {"squash_actions"}
    shared &= {"network", "activation"} if start.parts else shared
    differing = (name for name in sorted(shared) if getattr(old, name) != getattr(config, name))
    changes = [f"{name} = {getattr(old, name)!r}" for name in differing]
    if {*old.env_reading}.symmetric_difference(config.env_reading) & _felt_by(runner, spec):
        changes.append(f"env_reading = {list(old.env_reading)}")
    if ("network" in info.own) != (runner.context.network is not None):
        changes.append("its own network" if "network" in info.own else "a built-in one")
    squashes = getattr(old, "squash_actions", isinstance(old, CriticConfig))
    squashes &= can_squash(info.spec.lead.action) and not getattr(
        _network(runner), "_has_own_heads", 0
    )
    _refuse_changes(folder, changes, info.spec, squashes, start, runner)
    stored = read_checkpoint(folder, start.checkpoint)[1].items()
    arrays = {n.removeprefix(f"{LEARNER}."): x for n, x in stored if n.startswith(f"{LEARNER}.")}
    return _Source(arrays, old.algorithm, squashes)


def _of_policy(start: Start, runner: Runner) -> _Source:
    def activations(network: Any) -> set[Any]:
        return {getattr(x, "activation", None) for x in getattr(network, "torsos", {}).values()}

    policy: Any = start.source
    is_alike = activations(policy.network) == activations(_network(runner))
    changes, squashes = ["another activation"] * (not is_alike), _squashes(policy.network)
    _refuse_changes("the policy", changes, policy.spec, squashes, start, runner)
    return _Source(flatten(policy.params, "params"), "", squashes)


def _refuse_changes(
    what: object, changes: list[str], spec: Spec, squashes: bool, start: Start, runner: Runner
) -> None:
    has_head = not start.parts or any(is_within(x, start.parts) for x in _MEANS)
    if has_head and squashes != _squashes(_network(runner)):
        changes.append(f"squash_actions = {squashes}")
    if changes:
        raise ConfigError(f"{what} has {', '.join(changes)}; give this run the same")
    if not (start.parts or spec.has_shapes_of(runner.context.spec)):
        raise ConfigError(
            f"{what} has an env with {spec}; give this run the same, or name the parts that still "
            "fit in init_parts"
        )


def _matched(source: _Source, parts: tuple[str, ...], runner: Runner) -> Arrays:
    def role(name: str) -> str:
        return by_role(name).replace(*_MEANS) if source.squashes else by_role(name)

    def is_of_values(name: str) -> bool:
        return part_of(name).startswith(_OF_VALUES)

    wanted, given = _learned(runner), {role(n): x for n, x in source.arrays.items()}
    given.setdefault("params.reward_unit", np.zeros((), np.float32))  # if it scaled no rewards
    is_same = source.algorithm == runner.config.algorithm
    if parts:
        wanted = {name: x for name, x in wanted.items() if is_within(name, parts)}
    elif not is_same:
        wanted = {name: x for name, x in wanted.items() if name.startswith("params.")}
    if not parts:
        spare = given.keys() - set(map(role, wanted))
        for name in (
            x for x in sorted(spare) if part_of(x).startswith("normalizer") and "opponent" not in x
        ):
            raise ConfigError(f"it has {part_of(name)}; set normalize_observations as it was")
    taken, missed = {}, []
    for name, like in wanted.items():
        found = given.get(role(name))
        if source.squashes and _MEANS[1] in role(name) and found is not None and not is_same:
            size = runner.context.spec.action.size
            found = np.concatenate(
                [found[:size], np.zeros((like.shape[0] - size, *found.shape[1:]))]
            )
        if found is not None and found.shape == like.shape:
            taken[name] = found.astype(like.dtype)
        elif name.startswith("params.") and like.size:
            missed.append((name, like.shape, None if found is None else found.shape))
    for name, shape, other in missed:
        is_extra = is_of_values(name) or (source.squashes and "std" in name)
        if parts or is_same or not is_extra:
            raise ConfigError(
                f"this run needs {part_of(name)} of shape {shape}, but it has "
                f"{f'shape {other}' if other else 'no such array'}; give this run the same "
                "network, or name only the parts that fit in init_parts"
            )
    if any(is_of_values(name) for name, *_ in missed):  # Half of a critic is of no use.
        return {name: x for name, x in taken.items() if not is_of_values(name)}
    return taken


def _learned(runner: Runner) -> dict[str, Any]:
    """The shapes of the learner's arrays that another run's may replace."""

    def is_optimizer(part: Any) -> bool:
        return type(part).__module__.startswith("optax")

    named, found = runner.algorithm.inherited, {}
    for path, x in jax.tree.leaves_with_path(runner.like.learner, is_leaf=is_optimizer):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        is_float = not is_optimizer(x) and jnp.issubdtype(x.dtype, jnp.floating)
        if name.startswith(("params.opponent", "pool.kept")):  # Self-play begins again.
            continue
        if name.startswith(("params", *(named or ()))) or (named is None and is_float):
            found[name] = x
    return found


def _targets(runner: Runner) -> list[str]:
    """The fields of the learner that start as copies of the policy's weights."""
    like = runner.like.learner
    shape: Any = jax.tree.structure(getattr(like.params, "weights", ...))
    alike = [name for name, x in like._asdict().items() if shape == jax.tree.structure(x)]
    if not alike or jax.tree_util.treedef_is_leaf(shape):
        return []
    with jax.core.eval_context():
        first = jax.device_get(jax.jit(runner.algorithm.init)(jax.random.key(0)))
    copies = {
        x: jax.tree.map(np.array_equal, getattr(first, x), first.params.weights) for x in alike
    }
    return [name for name, same in copies.items() if jax.tree.all(same)]


def _network(runner: Runner) -> Any:
    return getattr(runner.algorithm.actor, "network", None)


def _squashes(network: Any) -> bool:
    head = getattr(network, "head", None)
    return getattr(network, "squashes", False) or isinstance(head, BoundedHead)


def _felt_by(runner: Runner, spec: Spec) -> set[str]:
    """The readings that change what this network is given, or what its outputs mean."""
    has_own_heads = getattr(_network(runner), "_has_own_heads", True)
    is_stretched = any(getattr(x, "scale", ()) for x in jax.tree.leaves(spec.action_parts))
    return {"plain_spaces", *["unscaled_heads"] * (has_own_heads and is_stretched)}
