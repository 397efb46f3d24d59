"""A `Spec` as strict JSON, for `run.json` and an export."""

import dataclasses
import math
from typing import Any

from jaxrl.core.agents import JointSpec, Kind
from jaxrl.core.spaces import Box, Codes, Discrete, MultiDiscrete, Nested, Spec

_SPACES: dict[str, Any] = {x.__name__.lower(): x for x in (Discrete, MultiDiscrete, Box, Codes)}
_NO_BOUND = {"low": -math.inf, "high": math.inf}  # JSON has no infinity, so these are null.


def spec_to_json(spec: Spec) -> dict[str, Any]:
    if isinstance(spec, JointSpec):
        kinds = [{"agents": x.agents, **spec_to_json(x.spec)} for x in spec.kinds]
        return {"kinds": kinds, "state_size": spec.state_size}
    spaces = {"observation": _to_json(spec.observation), "action": _to_json(spec.action_parts)}
    return spaces | ({"privileged": spec.privileged} if spec.privileged else {})


def spec_from_json(stored: dict[str, Any]) -> Spec:
    if "kinds" in stored:
        kinds = (Kind(tuple(x["agents"]), spec_from_json(x)) for x in stored["kinds"])
        return JointSpec.of(kinds, stored["state_size"])
    observation, action = _from_json(stored["observation"]), _from_json(stored["action"])
    return Spec(observation, Nested.of(action), privileged=tuple(stored.get("privileged", ())))


def _to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, dict):
        kind = "numbered" if any(isinstance(key, int) for key in space) else "dict"
        return {kind: {name: _to_json(part) for name, part in space.items()}}
    if isinstance(space, tuple):
        return {"tuple": [_to_json(part) for part in space]}
    fields = dataclasses.asdict(space)
    for name in fields.keys() & _NO_BOUND:
        fields[name] = [x if math.isfinite(x) else None for x in fields[name]]
    return {type(space).__name__.lower(): fields}


def _from_json(stored: dict[str, Any]) -> Any:
    ((kind, content),) = stored.items()
    if kind in ("dict", "numbered"):
        key = int if kind == "numbered" else str
        return {key(name): _from_json(part) for name, part in content.items()}
    if kind == "tuple":
        return tuple(_from_json(part) for part in content)
    fields = {
        name: tuple(_NO_BOUND[name] if y is None else y for y in x) if isinstance(x, list) else x
        for name, x in content.items()
    }
    return _SPACES[kind](**fields)
