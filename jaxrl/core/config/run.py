"""The settings that every algorithm has."""

import dataclasses
import inspect
import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

from jaxrl.core.config.settings import Role, setting, settings_of
from jaxrl.core.errors import ConfigError, unknown
from jaxrl.core.readings import Reading

MAX_INT32 = 2**31 - 1
TRACED = "_traced"  # An instance's attribute that names the settings whose values are traced.

OF_PLAY = {"is_offline": [False]}  # `applies`, for a setting of how data is gathered

_count = partial(setting, 0, at_least=0, at_most=MAX_INT32, applies=OF_PLAY)
_LENGTH, _LAYOUT = Role.TASK | Role.MAY_CHANGE, Role.INCIDENTAL | Role.MAY_CHANGE


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The settings of the environments, the run's length and the devices.

    Every config is a frozen dataclass made from this one, with its name in `algorithm`. Counts
    are totals over all devices.
    """

    algorithm: ClassVar[str]
    is_offline: ClassVar[bool] = False  # whether it learns from a dataset, and plays nothing
    _is_built_in: ClassVar[bool] = False

    env: str = setting(
        "CartPole-v1",
        "A gymnax name, or a name after `envpool:`, `gymnasium:`, `grid:`, `minigrid:`, `brax:`, "
        "`playground:`, `craftax:`, `jumanji:`, `jaxmarl:`, `pettingzoo:` or the prefix of your "
        "own suite.",
        roles=Role.TASK,
    )
    env_options: Mapping[str, Any] = setting(
        {},
        "Fields of the environment's parameters, or arguments of its constructor.",
        roles=Role.TASK,
    )
    test_env: str = setting(
        "",
        "An environment to play and log but never learn from; `same` is `env`.",
        applies=OF_PLAY,
        roles=Role.TASK,
    )
    test_env_options: Mapping[str, Any] = setting(
        {}, "The options of `test_env`, which inherits no `env_options`.", roles=Role.TASK
    )
    num_test_envs: int = _count("Copies of `test_env`, at least one per device; 0 is `num_envs`.")
    num_env_workers: int = _count(
        "Subprocesses per host for Gymnasium; 0 steps in this one.", at_most=1024, roles=_LAYOUT
    )
    resets_per_rollout: int = _count(
        "Starts that each compiled environment draws before a rollout and takes in turn; 0 draws "
        "each afresh."
    )
    env_reading: tuple[str, ...] = setting(
        (),
        "Other ways to read the environment, which a stored run may need.",
        choices=Reading._fields,
        roles=Role.TASK,
    )
    timeout_is_terminal: bool = setting(
        False, "Treat a time limit as a termination, as older code does.", applies=OF_PLAY
    )

    share_policy: bool = setting(
        True,
        "Agents with the same spaces share one policy, which is told whom it plays.",
        roles=Role.OF_AGENTS | Role.SHAPES_POLICY,
    )
    central_critic: bool = setting(
        False,
        "Each agent's critic also sees the global state, or else all observations.",
        roles=Role.OF_AGENTS | Role.SHAPES_POLICY,
    )
    opponent_pool: int = setting(
        0,
        "Earlier weights, evenly spaced over the run, that one of two sides may be played by.",
        at_least=0,
        at_most=1024,
        applies={"share_policy": [True]},
        roles=Role.OF_AGENTS,
    )
    opponent_share: float = setting(
        0.5,
        "The share of episodes that have an opponent from that pool.",
        at_least=0,
        at_most=1,
        roles=Role.OF_AGENTS,
    )

    total_steps: int = setting(
        500_000, "Environment steps to train for, in whole updates.", at_least=1, roles=_LENGTH
    )
    stop_at_return: float = setting(
        math.inf,
        "`fit` ends once the running return reaches this.",
        inf_is_off=True,
        takes_schedule=False,
        roles=_LENGTH,
    )
    num_envs: int = setting(4, "Environments that step together.", at_least=1, at_most=MAX_INT32)
    rollout_length: int = setting(
        128, "Steps per environment between updates.", at_least=1, at_most=MAX_INT32
    )
    policy_lag: int = _count(
        "1 acts with parameters one update old, so that a host environment steps during learning.",
        at_most=1,
    )
    num_devices: int = setting(
        1, "Devices that share the environments.", at_least=1, at_most=2**16, roles=_LAYOUT
    )
    num_actor_devices: int = _count(
        "Further devices that only act, for a host environment; 0 acts on the learner's.",
        at_most=2**16,
        roles=_LAYOUT,
    )
    num_actor_threads: int = setting(
        1,
        "Parts of a host environment's pool on each host; with 2, one steps while the other's "
        "actions are computed.",
        at_least=1,
        at_most=64,
        roles=_LAYOUT,
    )
    log_info: tuple[str, ...] = setting(
        (),
        "Numbers in the `info` of each episode's last step, to log as `info/NAME`.",
        roles=Role.TASK | Role.INCIDENTAL,
    )
    num_logs: int = setting(
        100, "Most rows of metrics.", at_least=1, at_most=1_000_000, roles=Role.INCIDENTAL
    )
    seed: int = setting(
        0, "Seed of `fit` and the command line.", at_least=0, at_most=2**32 - 1, roles=Role.TASK
    )
    # The settings that came with a preset or a stored run, as "NAME=VALUE". It is no setting.
    _inherited: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def __new__(cls, /, *args: Any, **fields: Any) -> Self:
        _check_class(cls)
        # The generated __init__ would refuse these too, but without the nearest match.
        known = settings_of(cls)
        for name in fields:
            if name not in known and name != "_inherited":
                raise unknown(f"{cls.algorithm} setting", name, known)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name, declared in settings_of(type(self)).items():
            if name not in vars(self).get(TRACED, ()):
                object.__setattr__(self, name, declared.check(getattr(self, name)))
        self._check_actors()
        if self.resets_per_rollout > self.rollout_length:
            raise ConfigError(
                f"resets_per_rollout = {self.resets_per_rollout} is more than a rollout can use; "
                f"lower it to at most rollout_length = {self.rollout_length}"
            )
        if self.num_updates == 0:
            raise ConfigError(
                f"total_steps = {self.total_steps} is less than one update of num_envs x "
                f"rollout_length = {self.steps_per_update} steps; raise total_steps to at least "
                f"{self.steps_per_update}"
            )
        if self.num_gradient_steps > MAX_INT32:
            raise ConfigError(
                f"total_steps = {self.total_steps} takes more gradient steps than the optimiser "
                f"can count ({MAX_INT32}); lower total_steps, or raise num_envs or rollout_length"
            )

    def _check_actors(self) -> None:
        for name, count in (("num_envs", self.num_envs), ("num_test_envs", self.test_group_size)):
            if missing := -count % self.num_devices:
                raise ConfigError(
                    f"{name} = {count} does not divide among {self.num_devices} devices; make "
                    f"{name} a multiple of num_devices, such as {count + missing}"
                )
        if self.num_actor_devices and not self.policy_lag:
            raise ConfigError(
                f"num_actor_devices = {self.num_actor_devices} is for acting while the learner "
                "works, which needs policy_lag = 1; set that too"
            )
        devices = self.num_actor_devices or self.num_devices
        shares = [("num_envs", self.num_envs, devices * self.num_actor_threads)]
        for name, count, parts in (*shares, ("num_test_envs", self.test_group_size, devices)):
            if count % parts:
                raise ConfigError(
                    f"{name} = {count} does not divide into {parts} equal parts, for "
                    f"num_actor_devices = {self.num_actor_devices} and num_actor_threads = "
                    f"{self.num_actor_threads}; make it a multiple of that"
                )

    @property
    def _typed(self) -> list[str]:
        """The settings that the user chose, and not a default, a preset or a stored run."""
        defaults = {
            x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
            for x in dataclasses.fields(self)
        }
        given = ((name, getattr(self, name)) for name in settings_of(type(self)))
        return [n for n, x in given if x != defaults[n] and f"{n}={x}" not in self._inherited]

    def _inheriting(self, names: Iterable[str] | None = None) -> Self:
        """A copy in which these settings, or all, do not count as typed."""
        names = settings_of(type(self)) if names is None else names
        return dataclasses.replace(self, _inherited=tuple(f"{x}={getattr(self, x)}" for x in names))

    @property
    def test_group_size(self) -> int:
        """The copies of `test_env`. Every device plays at least one."""
        return max(self.num_test_envs or self.num_envs, self.num_devices, self.num_actor_devices)

    @property
    def steps_per_update(self) -> int:
        """The environment steps of one rollout, at the most."""
        return self.num_envs * self.rollout_length

    @property
    def num_updates(self) -> int:
        """The calls of `learn` in the whole run, at the most."""
        return self.total_steps // self.steps_per_update

    @property
    def last_step(self) -> int:
        """The step at which the run ends, at the most."""
        return self.num_updates * self.steps_per_update

    @property
    def rows_per_chunk(self) -> int:
        """The steps of a whole episode that are played at a time, or 0 with plain rollouts."""
        return 0

    @property
    def num_gradient_steps(self) -> int:
        """Those that the step size is annealed over. Override it if an update takes several."""
        return self.num_updates

    @property
    def minibatch_size(self) -> int:
        """The rows behind one gradient step."""
        return self.steps_per_update

    def _build(self, context: Any) -> Any:
        """`register_algorithm` puts the algorithm's `build` here."""
        raise ConfigError(f"{type(self).__name__} has no algorithm; pass it to register_algorithm")


def _check_class(cls: type[RunConfig]) -> None:
    """Refuse a subclass of which some part would be ignored."""
    if hasattr(cls, "loss") and cls._is_built_in:
        raise ConfigError(
            f"{cls.__name__} has a loss, which {cls.algorithm} would never call; subclass "
            "jaxrl.extend.Config instead"
        )
    settings = {field.name for field in dataclasses.fields(cls)}
    for base in (x for x in cls.__mro__ if issubclass(x, RunConfig)):
        taken = inspect.get_annotations(base) if "__dataclass_fields__" in vars(base) else {}
        for name, x in vars(base).items():
            is_default = name in settings and not inspect.isdatadescriptor(x)
            if (is_default and name not in taken) or isinstance(x, dataclasses.Field):
                raise ConfigError(
                    f"{base.__name__}.{name} would be ignored; give it a type annotation, and put "
                    "@dataclasses.dataclass(frozen=True, kw_only=True) above the class"
                )
