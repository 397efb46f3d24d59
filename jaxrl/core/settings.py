"""Declaring a setting, and checking a value against its declaration."""

import dataclasses
import math
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.core.errors import ConfigError, unknown


@dataclasses.dataclass(frozen=True)
class Setting:
    """What one field of a config means, and which values it takes."""

    doc: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    inf_is_off: bool = False
    choices: Sequence[str] = ()
    added: bool = False  # after the first release, whose stored configs therefore lack it
    name: str = ""
    kind: type = object

    def check(self, value: Any) -> Any:
        """Return `value` as a plain Python value of this setting's type, or raise."""
        if hasattr(value, "tolist"):
            value = self._from_array(value)
        if self.kind in (int, float):
            return self._number(value, self.kind)
        if self.kind is tuple:
            if not isinstance(value, list | tuple):
                raise self._refuse(value, "a list of whole numbers, such as [64, 64]")
            return tuple(self._number(item, int) for item in value)
        if self.kind is Mapping:
            if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
                raise self._refuse(value, "a table of names and values")
            return dict(value)
        if self.kind is bool and not isinstance(value, bool):
            raise self._refuse(value, "true or false")
        if self.kind is str and not isinstance(value, str):
            is_object = self.name in ("env", "test_env", "network", "optimizer")
            hint = f" (pass your own as make_train(config, {self.name}=...))" if is_object else ""
            raise self._refuse(value, f"a name{hint}")
        if self.choices and value not in self.choices:
            raise unknown(self.name, value, self.choices)
        return value

    def _from_array(self, value: Any) -> Any:
        try:
            return value.tolist()
        except TypeError:
            raise ConfigError(
                f"{self.name} is a traced value, which a Config cannot hold; pass float settings "
                "to the training function instead, as in train(key, learning_rate=...)"
            ) from None

    def _number(self, value: Any, kind: type) -> Any:
        noun = "a whole number" if kind is int else "a number"
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self._refuse(value, noun)
        if isinstance(value, float):
            if kind is int and not value.is_integer():
                raise self._refuse(value, noun)
            if not math.isfinite(value) and not (self.inf_is_off and value > 0):
                raise self._refuse(value, "a finite number")
        if self.at_least is not None and value < self.at_least:
            raise self._refuse(value, f"at least {self.at_least}")
        if self.above is not None and value <= self.above:
            hint = " (inf turns it off)" if self.inf_is_off else ""
            raise self._refuse(value, f"above {self.above}{hint}")
        if self.at_most is not None and value > self.at_most:
            raise self._refuse(value, f"at most {self.at_most}")
        return kind(value)

    def _refuse(self, value: Any, wanted: str) -> ConfigError:
        shown = " ".join(repr(value).split())[:80]
        return ConfigError(f"{self.name} is {shown}, but must be {wanted}")


def setting(default: Any, doc: str, **limits: Any) -> Any:
    """Declare a field of a config, within `at_least`, `above`, `at_most` or `choices`."""
    metadata = {"setting": Setting(doc, **limits)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def checked(name: str, value: Any, kind: type, **limits: Any) -> Any:
    """Check an argument as if it were a setting."""
    return Setting("", name=name, kind=kind, **limits).check(value)


def settings_of(config_class: type) -> dict[str, Setting]:
    """Every setting of a config class. A subclass that only changes a default keeps the limits."""
    declared = {
        name: field.metadata["setting"]
        for base in reversed(config_class.__mro__)
        for name, field in vars(base).get("__dataclass_fields__", {}).items()
        if "setting" in field.metadata
    }
    hints = typing.get_type_hints(config_class)
    return {
        field.name: dataclasses.replace(
            declared.get(field.name, Setting("")),
            name=field.name,
            kind=typing.get_origin(hints[field.name]) or hints[field.name],
        )
        for field in dataclasses.fields(config_class)
    }
