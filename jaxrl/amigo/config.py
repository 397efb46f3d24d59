"""AMIGo's settings."""

import dataclasses
from functools import partial

from jaxrl import impala
from jaxrl.extend import ConfigError, setting

MAX_INT32 = 2**31 - 1

_of_teacher = partial(setting, applies={"teacher": [True]})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(impala.Config):
    """Settings of AMIGo, whose student has IMPALA's. `docs/settings.md` describes each."""

    algorithm = "amigo"

    env: str = "grid:KeyCorridorS3R3"
    total_steps: int = 5_000_000
    timeout_is_terminal: bool = True
    num_envs: int = 32
    rollout_length: int = 24
    policy_lag: int = 0
    network: str = "maze_mlp"
    hidden_sizes: tuple[int, ...] = (128, 128)
    shared_network: bool = True
    recurrent_size: int = 256
    normalize_observations: bool = False
    normalize_returns: bool = False
    optimizer: str = "adam"
    optimizer_eps: float = 1e-5
    learning_rate: float = 1e-3
    entropy_coef: float = 5e-4

    teacher: bool = setting(True, "Set goals. Without, the student is plain IMPALA.")
    extrinsic_reward: bool = setting(True, "Let the maze's own reward pay student and teacher.")
    frame_stack: int = setting(
        1, "Latest grids that student and teacher see.", at_least=1, at_most=64
    )
    modify: bool = _of_teacher(True, "A goal is reached when its cell changes, not when stood on.")
    boundary_awareness: bool = setting(
        True,
        "Pay the teacher for a cell that differs in the next episode.",
        applies={"modify": [True], "teacher": [True]},
    )
    restart_episode: bool = setting(False, "End the episode when a goal is reached.")
    inner_goals: bool = setting(False, "Set no goal on the outer wall.")
    goal_horizon: int = _of_teacher(
        0,
        "Steps over which a goal's pay falls to 0.1; 0 is the maze's time limit.",
        at_least=0,
        at_most=MAX_INT32,
    )

    teacher_reward: str = _of_teacher(
        "threshold",
        "How the steps to a goal pay the teacher.",
        choices=("threshold", "gaussian", "linear", "constant"),
    )
    negative_reward: float = setting(
        -0.3,
        "The teacher's pay for a goal that is too easy or too hard.",
        at_least=-1,
        at_most=0,
        applies={"teacher_reward": ["threshold", "constant"], "teacher": [True]},
    )
    gaussian_width: float = setting(
        15.0, "Deviation of the pay, in steps.", above=0, applies={"teacher_reward": ["gaussian"]}
    )
    novelty: bool = setting(False, "Pay the teacher 0.1 more for a goal on an object.")
    target_steps: int = _of_teacher(
        7, "The first `t*`: the steps that a goal should take.", at_least=1, at_most=MAX_INT32
    )
    max_target_steps: int = _of_teacher(100, "The greatest `t*`.", at_least=1, at_most=MAX_INT32)
    curriculum_threshold: float = _of_teacher(
        0.3, "Mean pay that makes a teacher batch a good one."
    )
    curriculum_batches: int = _of_teacher(
        10, "Good batches in a row that raise `t*` by 1.", at_least=1, at_most=MAX_INT32
    )
    teacher_batch_size: int = _of_teacher(150, "Finished goals per teacher update.", at_least=1)
    goal_queue_size: int = _of_teacher(
        1024, "Finished goals that can wait; more are dropped.", at_least=1, at_most=2**24
    )
    teacher_learning_rate: float = _of_teacher(1e-3, "The teacher's step size.", at_least=0)
    teacher_entropy_coef: float = _of_teacher(
        0.1, "Weight of the teacher's entropy bonus.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.teacher and not self.extrinsic_reward:
            raise ConfigError(
                "teacher and extrinsic_reward are both false, so nothing pays the student; AMIGo "
                "needs at least one of them"
            )
        for name in ("restart_episode", "novelty", "inner_goals"):
            if getattr(self, name) and not self.teacher:
                raise ConfigError(
                    f"{name} is about goals, and AMIGo needs its teacher to set them; leave "
                    f"{name} out, or set teacher = true"
                )
        for small, large in (
            ("target_steps", "max_target_steps"),
            ("teacher_batch_size", "goal_queue_size"),
        ):
            if getattr(self, small) > getattr(self, large):
                raise ConfigError(
                    f"{small} = {getattr(self, small)} is more than {large} = "
                    f"{getattr(self, large)}; AMIGo needs {large} to be at least as large"
                )
        for name in ("normalize_observations", "normalize_returns"):
            if getattr(self, name):
                raise ConfigError(
                    f"{name} is true, but AMIGo needs cells and rewards as they are; leave it out"
                )
