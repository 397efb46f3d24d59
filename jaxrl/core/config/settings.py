"""Declaring a setting, and checking a value against its declaration."""

import dataclasses
import enum
import functools
import inspect
import math
import types
import typing
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from jaxrl.core.config.schedules import Schedule, parse_call
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.registry import Registry

_MOST_ITEMS = 256


class Role(enum.Flag):
    """What a setting means to the tools around training. Join several with `|`."""

    NONE = 0
    TASK = enum.auto()  # What is played and for how long, which rival algorithms share.
    SHAPES_POLICY = enum.auto()  # `init_from` needs the same value.
    MAY_CHANGE = enum.auto()  # A run may resume with another value.
    INCIDENTAL = enum.auto()  # Runs that differ only in this are seeds of one curve.
    OF_NETWORK = enum.auto()  # The user's own `network=` replaces it.
    OF_OPTIMIZER = enum.auto()  # The user's own `optimizer=` replaces it.
    OF_AGENTS = enum.auto()  # It needs an environment with several agents.


@dataclasses.dataclass(frozen=True)
class Setting:
    """What one field of a config means, and which values it takes."""

    doc: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    inf_is_off: bool = False
    takes_schedule: bool = False  # `setting` allows one unless it is told otherwise.
    choices: Iterable[Any] = ()
    applies: Mapping[str, Container[Any]] | None = None  # only with these values of other settings
    roles: Role | None = None  # or those that it has in a base class
    kept_if: str = ""  # a switch with which it still acts beside the user's own object
    name: str = ""
    kind: type = object
    items: tuple[Any, ...] = (int, ...)  # the types in a tuple, as its annotation has them
    is_optional: bool = False

    def check(self, value: Any) -> Any:
        """Return `value` as a plain Python value of this setting's type, or raise."""
        if value is None and self.is_optional:
            return None
        if hasattr(value, "tolist"):
            value = self._from_array(value)
        is_schedule = isinstance(value, Schedule) or (isinstance(value, str) and parse_call(value))
        if is_schedule and self.kind is float:
            return self._schedule(Schedule(self.name, str(value)))
        if self.kind in (int, float):
            value = self._number(value, self.kind)
        if self.kind in (tuple, list):
            return self.kind(self._items(value))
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
        if isinstance(self.choices, Registry):
            self.choices.check(value)
        if self.choices and value not in self.choices:
            raise unknown(self.name, value, map(str, self.choices))
        return value

    def _schedule(self, schedule: Schedule) -> Schedule:
        if not self.takes_schedule:
            raise self._refuse(schedule, "one number, since it cannot follow a schedule")
        # No update begins at the very end, so the last value may be the bound itself.
        is_unused = schedule.shares[-1] == 1 and schedule.values[-1] == self.above
        for value in schedule.values[: -1 if is_unused else None]:
            dataclasses.replace(self, name=f"a value of {self.name}")._number(value, float)
        return schedule

    def _items(self, value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            is_whole = self.items == (int, ...)
            raise self._refuse(value, "a list" + " of whole numbers, such as [64, 64]" * is_whole)
        if len(value) > _MOST_ITEMS:
            raise self._refuse(value, f"a list of at most {_MOST_ITEMS}")
        hints = self.items[:1] * len(value) if self.items[-1] is ... else self.items
        if len(value) != len(hints):
            raise self._refuse(value, f"a list of {len(hints)}")
        one = dataclasses.replace(self, takes_schedule=False)
        return [one.of_type(hint).check(item) for hint, item in zip(hints, value, strict=True)]

    def of_type(self, hint: Any) -> "Setting":
        """This setting, for a field annotated with `hint`."""
        origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin in (typing.Union, types.UnionType):
            others = [x for x in arguments if x is not type(None)]
            one = others[0] if len(others) == 1 else float if {*others} == {int, float} else object
            return dataclasses.replace(self.of_type(one), is_optional=type(None) in arguments)
        if origin is typing.Literal:
            return dataclasses.replace(self, kind=type(arguments[0]), choices=arguments)
        kind = {Sequence: tuple, dict: Mapping}.get(origin, origin)
        items = arguments if origin is tuple and arguments else (*(arguments[:1] or [object]), ...)
        return dataclasses.replace(self, kind=kind, items=items, is_optional=False)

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
    """Declare a field of a config. `doc` is its text in `--help`.

    Its limits are `at_least`, `above`, `at_most` and `choices`, and `inf_is_off=True` admits
    infinity. With `applies={"optimizer": ["rmsprop"]}`, changing it is an error unless the
    other setting has one of those values. A float may be given a schedule, unless you set
    `takes_schedule=False`, as you should for one that only `init` reads. `roles` takes a `Role`.
    """
    limits.setdefault("takes_schedule", True)
    metadata = {"setting": Setting(doc, **limits)}
    if isinstance(default, dict | list):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def checked(name: str, value: Any, kind: type, **limits: Any) -> Any:
    """Check an argument as if it were a setting."""
    return Setting("", name=name, kind=kind, **limits).check(value)


def settings_of(config_class: type) -> Mapping[str, Setting]:
    """Every setting of a config class. A subclass that only changes a default keeps the limits."""
    return _settings_of(config_class)


@functools.lru_cache(maxsize=256)
def _settings_of(config_class: Any) -> Mapping[str, Setting]:
    declared: dict[str, Setting] = {}
    bare = Setting("", takes_schedule=True, roles=Role.NONE)
    for base in reversed(config_class.__mro__):
        own = inspect.get_annotations(base)
        for name, field in vars(base).get("__dataclass_fields__", {}).items():
            if name in own and (new := field.metadata.get("setting")):
                roles = declared.get(name, bare).roles if new.roles is None else new.roles
                declared[name] = dataclasses.replace(new, roles=roles)
    hints = typing.get_type_hints(config_class)
    return {
        x.name: dataclasses.replace(declared.get(x.name, bare), name=x.name).of_type(hints[x.name])
        for x in dataclasses.fields(config_class)
        if x.init and x.name != "_inherited"  # The others are worked out from these.
    }


def with_role(config_class: type, role: Role) -> set[str]:
    return {name for name, x in settings_of(config_class).items() if x.roles and role in x.roles}
