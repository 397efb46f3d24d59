"""The groups of settings of the algorithms that learn Q-values."""

import dataclasses

from jaxrl.core.config.parts import ACTIVATIONS, NetworkConfig, OptimizerConfig
from jaxrl.core.config.run import MAX_INT32, OF_PLAY, RunConfig
from jaxrl.core.config.settings import Role, setting
from jaxrl.core.errors import ConfigError

REACH = 100.0  # of the atoms that follow the rewards, in the rewards' unit

_MOST_ATOMS = 1024
_OF_EPSILON = {"at_most": 1, "takes_schedule": False}  # Together they are a schedule.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpsilonConfig(RunConfig):
    """The settings by which `q_actor` explores."""

    first_epsilon: float = setting(
        1.0, "The chance of a random action at the start.", at_least=0, **_OF_EPSILON
    )
    final_epsilon: float = setting(
        0.05, "That chance once it has fallen.", at_least=0, **_OF_EPSILON
    )
    exploration_share: float = setting(
        0.1, "The share of `total_steps` over which it falls.", above=0, **_OF_EPSILON
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayConfig(RunConfig):
    """The settings of `feeds.Replay`."""

    buffer_size: int = setting(
        100_000,
        "Steps that the replay buffer holds.",
        at_least=1,
        at_most=MAX_INT32,
        applies=OF_PLAY,
    )
    batch_size: int = setting(
        256, "Transitions, or sequences of them, per gradient step.", at_least=1, at_most=2**24
    )
    num_batches: int = setting(
        1, "Gradient steps after each rollout.", at_least=1, at_most=2**20, applies=OF_PLAY
    )
    warm_up_steps: int = setting(
        1000, "Steps to collect before learning starts.", at_least=0, applies=OF_PLAY
    )
    n_step: int = setting(1, "Most rewards before a target bootstraps.", at_least=1, at_most=256)
    gamma: float = setting(0.99, "Discount.", at_least=0, at_most=1)
    checkpoint_buffer: bool = setting(
        True,
        "Save the buffer. Without, a resumed run starts with an empty one.",
        applies=OF_PLAY,
        roles=Role.MAY_CHANGE,
    )
    sequence_length: int = setting(
        16, "The steps of each draw, for a network with memory.", at_least=1, at_most=2**16
    )
    burn_in: int = setting(
        8, "The steps before those, which only fill that memory.", at_least=0, at_most=2**16
    )
    dataset: str = setting("", "A local Minari dataset, as `minari:ID`.", roles=Role.TASK)
    demonstrations: float = setting(
        0.0,
        "The share of each batch that is drawn from `dataset`.",
        at_least=0,
        at_most=1,
        applies=OF_PLAY,
    )
    hindsight_goals: int = setting(
        0,
        "Draws that are given a goal which their episode later reached, for each that is not.",
        at_least=0,
        at_most=1000,
        applies=OF_PLAY,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if missing := -self.batch_size % self.num_devices:
            raise ConfigError(
                f"batch_size = {self.batch_size} does not divide among {self.num_devices} "
                f"devices; make it a multiple of num_devices, such as {self.batch_size + missing}"
            )
        if self.is_offline:
            return
        least = self.steps_per_update * max(2, self.warm_up_updates)
        if self.buffer_size < least:
            raise ConfigError(
                f"buffer_size = {self.buffer_size} is less than two rollouts, or than "
                f"warm_up_steps in whole rollouts; raise it to at least {least}"
            )
        if self.num_updates < self.warm_up_updates:
            raise ConfigError(
                f"total_steps = {self.total_steps} ends the run before learning starts, at step "
                f"{self.warm_up_updates * self.steps_per_update}; raise total_steps, or lower "
                "warm_up_steps"
            )

    @property
    def warm_up_updates(self) -> int:
        """The number of the first update that learns. A transition takes two rows."""
        return -(-max(self.warm_up_steps, 2 * self.num_envs) // self.steps_per_update)

    @property
    def num_gradient_steps(self) -> int:
        return (self.num_updates - self.warm_up_updates + 1) * self.num_batches

    @property
    def minibatch_size(self) -> int:
        return self.batch_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineConfig(ReplayConfig):
    """The settings of `feeds.Offline`. List it first among the bases."""

    is_offline = True

    env: str = setting("", "An environment to score the policy on, if there is one.")
    total_steps: int = setting(50_000, "Gradient steps to train for.", at_least=1)
    num_envs: int = setting(1, "It stays 1, as nothing is played.", choices=[1])
    rollout_length: int = setting(1, "It stays 1, as nothing is played.", choices=[1])

    def _check_actors(self) -> None:
        """It has none."""

    @property
    def num_gradient_steps(self) -> int:
        return self.total_steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class AtomsConfig(RunConfig):
    """The settings of a value's unit, and of its distribution (Bellemare et al., 2017)."""

    normalize_rewards: bool = setting(
        False, "Learn from rewards in units of their root mean square."
    )
    num_atoms: int = setting(
        1,
        "Returns that a value is a distribution over; 1 is a plain value.",
        at_least=1,
        at_most=_MOST_ATOMS,
    )
    value_range: tuple[float, float] | None = setting(
        None,
        "The least and greatest of them, in the task's units; none follows the rewards.",
        applies={"num_atoms": range(2, _MOST_ATOMS + 1)},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_atoms > 1 and not (self.value_range or self.normalize_rewards):
            raise ConfigError(
                "num_atoms needs a range for its returns; set value_range to cover the task's "
                "discounted returns, or set normalize_rewards = true"
            )
        if self.value_range and self.value_range[0] >= self.value_range[1]:
            raise ConfigError(f"value_range is {list(self.value_range)}; put the lesser end first")

    @property
    def atoms(self) -> tuple[float, ...]:
        """Those returns, evenly spaced, or none for a plain value."""
        (low, high), gaps = self.value_range or (-REACH, REACH), self.num_atoms - 1
        return tuple(low + (high - low) * i / gaps for i in range(gaps + 1)) if gaps else ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class CriticConfig(AtomsConfig, ReplayConfig, OptimizerConfig, NetworkConfig):
    """The settings of `BoundedActor` and `Critics`, with defaults for continuous control."""

    env: str = "Pendulum-v1"
    total_steps: int = 100_000
    num_envs: int = 1
    rollout_length: int = 1
    hidden_sizes: tuple[int, ...] = (256, 256)
    activation: str = setting(
        "relu",
        "The nonlinearity of actor and critics.",
        choices=ACTIVATIONS,
        roles=Role.SHAPES_POLICY,
    )
    optimizer_eps: float = 1e-8
    learning_rate: float = 1e-3
    anneal_learning_rate: bool = False
    max_grad_norm: float = float("inf")

    critic_sizes: tuple[int, ...] = setting(
        (256, 256), "Widths of each critic's dense layers.", at_least=1, at_most=2**24
    )
    tau: float = setting(0.005, "The share by which a target moves at a time.", above=0, at_most=1)
    policy_delay: int = setting(
        1, "The critics' steps for each of the actor's.", at_least=1, at_most=MAX_INT32
    )
    pessimistic: bool = setting(
        True, "Trust the lower critic. Without, each has its own target and the actor their mean."
    )
    weight_decay: float = setting(
        0.0,
        "AdamW's, for actor and critics.",
        at_least=0,
        applies={"optimizer": ["adam"]},
        roles=Role.OF_OPTIMIZER,
    )
