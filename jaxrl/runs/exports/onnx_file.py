"""A policy's `act` as an ONNX model, with the inputs and outputs that `docs/export.md` lists."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from jaxrl.core.errors import ConfigError
from jaxrl.core.spaces import named
from jaxrl.core.trees import dotted
from jaxrl.networks.policy import Policy
from jaxrl.ops.kernels.forms import forced
from jaxrl.runs.exports.graph import Graph
from jaxrl.runs.exports.translating import Missing, Translator


def onnx_bytes(policy: Policy, greedy: bool, about: dict[str, Any]) -> bytes:
    first, structure = jax.tree.flatten(policy.initial_carry())

    def act(observation: Any, carry: list[Any], *reward: Any) -> Any:
        options: Any = {"greedy": greedy, "reward": reward[0] if reward else 0.0}
        carry = jax.tree.unflatten(structure, carry)
        action, carry = policy.act(observation, carry, jax.random.key(0), **options)
        return named(action), jax.tree.leaves(carry)

    seen = jax.eval_shape(lambda: named(policy.spec.public.blank_observation()))
    rewards = [jnp.float32(0)] * policy.network.takes_feedback
    with forced("plain"):
        traced, (action, _) = jax.make_jaxpr(act, return_shape=True)(seen, first, *rewards)
    carries = {f"carry_{i}": jnp.asarray(x) for i, x in enumerate(first)}
    others = carries | dict(zip(["reward"], rewards, strict=False))
    outputs = _by_name("action", action) | {f"next_{name}": x for name, x in carries.items()}
    inputs = _by_name("observation", seen)
    short = {name.removeprefix("observation."): x for name, x in inputs.items()}
    is_clear = not any(x in others | outputs or x.endswith("_noise") or x[:1] in "/" for x in short)
    inputs = (short if isinstance(seen, dict) and is_clear else inputs) | others

    graph = Graph()
    results = Translator(graph).run(traced, *map(graph.input, inputs, inputs.values()))
    for missing in (x for x in results if isinstance(x, Missing)):
        raise ConfigError(
            f"policy uses the operation {missing.cause}, which jaxrl cannot translate to ONNX; "
            "write that part of the network another way, or export a .zip"
        )
    about |= {"initial_carry": {n: np.asarray(x).tolist() for n, x in carries.items() if x.any()}}
    ends = dict(zip(outputs, zip(results, outputs.values(), strict=True), strict=True))
    return graph.model(ends, {"policy.json": json.dumps(about)}).SerializeToString()


def is_export(data: bytes) -> bool:
    try:
        return onnx.ModelProto.FromString(data).producer_name == "jaxrl"
    except DecodeError:
        return False


def _by_name(prefix: str, tree: Any) -> dict[str, Any]:
    return {dotted(prefix, path).rstrip("."): x for path, x in jax.tree.leaves_with_path(tree)}
