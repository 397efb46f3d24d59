"""What the benchmark measures. The first entrant of a case is compared with each of the others."""

import math
import os
from typing import Any, NamedTuple

import published


class Entrant(NamedTuple):
    label: str
    worker: str  # workers/run_<worker>.py
    venv: str = "jaxrl"
    changes: dict[str, Any] = {}  # noqa: RUF012 (to the case's settings)
    variant: str = ""  # for the worker


class Case(NamedTuple):
    preset: str
    short_steps: int  # per seed, unless --full
    entrants: tuple[Entrant, ...]
    changes: dict[str, Any] = {}  # noqa: RUF012 (to the preset)
    seeds: int = 1
    rehearsal: dict[str, Any] | None = None  # smaller settings, for when there is no accelerator


CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
EVERY_CORE = {"num_devices": max(n for n in (1, 2, 4, 8) if n <= CORES)}

FARAMA = {"env": "minigrid:KeyCorridorS3R3", "total_steps": 24_000}

JAXRL = Entrant("jaxrl", "jaxrl")
REJAX = Entrant("rejax", "rejax", "rejax")
SB3 = Entrant("sb3", "sb3", "sb3")
NOTEBOOK = (
    Entrant("jaxrl", "notebook"),
    *(Entrant(x, "notebook", variant=x) for x in ("tuned", "again", "changed", "new process")),
)
ATARI = (
    Entrant("jaxrl", "host"),
    Entrant("sb3", "sb3_atari", "sb3"),
    Entrant("sb3, tuned", "sb3_atari", "sb3", variant="tuned"),
)
HALVES, APART = {"num_actor_threads": 2}, {"policy_lag": 1, "num_actor_devices": 1}
WHOLE_RUNS = (
    Entrant("jaxrl", "host", changes=HALVES),
    Entrant("one thread", "host"),
    Entrant("torch", "torch_update", "torch", variant="playing"),
)
NESTED, NESTED_PQN, NESTED_SAC = (
    (Entrant("jaxrl", "jaxrl", variant="warm"), Entrant("nested scans", f"nested_{name}"))
    for name in ("ppo", "pqn", "sac")
)
UPDATES = (Entrant("jaxrl", "update"), Entrant("torch", "torch_update", "torch"))
FEW_FRAMES = {"num_envs": 2, "rollout_length": 8, "num_epochs": 1, "total_steps": 16}

SB3_REPLAY = Entrant("sb3", "sb3_replay", "sb3", variant="stable_baselines3")
SBX = Entrant("sbx", "sb3_replay", "sbx", variant="sbx")
CONTINUOUS = (JAXRL, SBX, REJAX, SB3_REPLAY)
MUJOCO = (Entrant("jaxrl", "host"), SBX)
# The wide products of a step. Both critics have a target, a forward and two backward ones. SAC's
# actor adds four, and four through the critics. TD3's adds one, and five on every other step.
# Each of Brax's four wide layers has one to act and three in each of four epochs, for 256 steps.
PRODUCTS = {
    name: Entrant("products alone", "products", variant=str(count))
    for name, count in {"sac": 16, "td3": 11.5, "brax": 4 * 13 / 256}.items()
}
BUFFERS = (Entrant("1,000,000 steps", "buffers"),)
# What every peer can do too.
PLAIN_DQN = {"rollout_length": 1, "num_batches": 1, "n_step": 1, "double": False, "dueling": False}
FLAT = {"network": "mlp", "hidden_sizes": (64, 64)}
EARLY = {"warm_up_steps": 128}
WIDE = EARLY | {"hidden_sizes": (256, 256), "critic_sizes": (256, 256), "batch_size": 256}
PARALLEL = {
    "num_envs": 1024,
    "batch_size": 8192,
    "num_batches": 2,
    "buffer_size": 2**20,
    "warm_up_steps": 10_240,
}

BRAX = (Entrant("jaxrl", "jaxrl", variant="warm"), Entrant("brax", "brax"))
SIMULATOR = (Entrant("jaxrl", "simulator"),)  # The bare simulator runs inside it.
# Brax's published settings, for fewer environments and with a minibatch of whole rollouts.
FEWER = {"num_envs": 256, "rollout_length": 20, "num_minibatches": 8, "resets_per_rollout": 1}
# What Brax's PPO can do too, with the networks of the quick presets.
LIKE_BRAX = {"anneal_learning_rate": False, "value_clip_range": math.inf}
TINY = {
    "env_options": {},
    "hidden_sizes": (8,),
    "shared_network": True,
    "num_epochs": 1,
    "num_minibatches": 1,
    "normalize_observations": False,
    "learning_rate": 0.0,  # so that its episodes stay as long as the bare simulator's
}
MANY = {"num_envs": 4096, "rollout_length": 32, "resets_per_rollout": 1}
FEW = {"num_envs": 64, "total_steps": 10_240}


def to_score(task: str, preset: str, score: float, every: int) -> Case:
    """The time to `score`, evaluated `every` so many steps, with each library's own settings."""
    goal = {"preset": preset, "score": score, "every": every}
    rejax, zoo = (goal | {"published": x[task]} for x in (published.REJAX, published.ZOO))
    entrants = (
        Entrant("jaxrl", "solve", changes=goal),
        Entrant("rejax", "rejax_solve", "rejax", rejax),
        Entrant("sb3", "sb3_solve", "sb3", zoo, "stable_baselines3"),
        Entrant("sbx", "sb3_solve", "sbx", zoo, "sbx"),
    )
    return Case(preset, 0, entrants)


# One evaluation, at 100,000 steps, which any score passes.
ONCE = {"preset": "sac/mujoco", "score": -1e9, "every": 100_000, "most_seconds": 7200}
CHEETAH = (
    Entrant("jaxrl", "solve", changes=ONCE),
    Entrant("sbx", "sb3_solve", "sbx", ONCE | {"published": published.ZOO["cheetah"]}, "sbx"),
)
MILLION = Entrant("jaxrl", "offline", variant="1000000")
OFFLINE = (MILLION, Entrant("d3rlpy", "d3rlpy", "d3rlpy", variant=MILLION.variant))
GOALS = {"hindsight_goals": 4, "num_envs": 1, "n_step": 1, "batch_size": 128}
BITS = GOALS | PLAIN_DQN | {"gamma": 0.9, "hidden_sizes": (256,), "target_period": 50}
BITS |= {"warm_up_steps": 200, "learning_rate": 1e-3, "anneal_learning_rate": False}
MAZE = GOALS | {
    "env": "gymnasium:gymnasium_robotics:PointMaze_UMaze-v3",
    "env_options": {"continuing_task": False},
    "gamma": 0.98,
    "warm_up_steps": 600,
    "buffer_size": 50_000,
}
SB3_GOALS = Entrant("sb3", "sb3_hindsight", "sb3")
ZOO = (Entrant("jaxrl", "host", variant="zoo"), Entrant("sb3", "sb3_zoo", "sb3"))
RAW = {"normalize_observations": False}
CROWDS = tuple(Entrant(f"{n} agents", "crowd", variant=str(n)) for n in (3, 30))


def to_goals(preset: str, steps: int, changes: dict[str, Any], every: int) -> Case:
    """The time until 90% of the goals are reached, with the same settings."""
    goal = {"score": 0.9, "every": every, "most_seconds": 600}
    entrants = (
        Entrant("jaxrl", "hindsight", changes=goal),
        SB3_GOALS._replace(changes=goal),
        Entrant("no hindsight", "hindsight", changes=goal | {"hindsight_goals": 0}),
    )
    return Case(preset, steps, entrants, changes)


SUITES = {
    "solve": {
        "solve-cartpole": to_score("cartpole", "ppo/cartpole", 475, 4096),
        "solve-acrobot": to_score("acrobot", "ppo/acrobot", -100, 4096),
        "solve-pendulum": to_score("pendulum", "sac/pendulum", -200, 500),
        "solve-breakout": to_score("breakout", "ppo/breakout", 10, 32_768),
    },
    "compiled": {
        "ppo-cartpole": Case("ppo/cartpole", 76_800, (JAXRL, REJAX, SB3)),
        "ppo-cartpole-16": Case("ppo/cartpole", 51_200, (JAXRL, REJAX), seeds=16),
        "ppo-breakout": Case("ppo/breakout", 163_840, (JAXRL, REJAX, SB3)),
        "ppo-breakout-cores": Case(
            "ppo/breakout", 163_840, (JAXRL._replace(changes=EVERY_CORE), REJAX)
        ),
        "ppo-breakout-16": Case("ppo/breakout", 32_768, (JAXRL, REJAX), seeds=16),
        "a2c-cartpole": Case("a2c/cartpole", 102_400, (JAXRL, SB3)),
        "notebook": Case("a2c", 200_000, NOTEBOOK),
        "minatar-seaquest": Case(
            "a2c/cartpole",
            64_000,
            (Entrant("jaxrl", "env"), Entrant("gymnax", "env", variant="gymnax")),
            {"env": "Seaquest-MinAtar", "num_envs": 64},
        ),
    },
    "off-policy": {
        "dqn-cartpole": Case("dqn/cartpole", 40_000, (JAXRL, REJAX, SB3_REPLAY), PLAIN_DQN),
        "dqn-breakout": Case("dqn/minatar", 20_000, (JAXRL, REJAX), FLAT | EARLY),
        "pqn-cartpole": Case("pqn/cartpole", 409_600, (JAXRL, REJAX), {"optimizer": "adam"}),
        "pqn-breakout": Case("pqn/minatar", 204_800, (JAXRL, REJAX), FLAT | {"optimizer": "adam"}),
        **{f"{x}-pendulum": Case(f"{x}/pendulum", 3000, CONTINUOUS, EARLY) for x in ("sac", "td3")},
        **{
            f"{x}-wide": Case(f"{x}/pendulum", 1200, (*CONTINUOUS, PRODUCTS[x]), WIDE)
            for x in ("sac", "td3")
        },
        **{
            f"{x}-cheetah": Case(f"{x}/mujoco", 1200, (*MUJOCO, PRODUCTS[x]), EARLY)
            for x in ("sac", "td3")
        },
        "buffer": Case("dqn/cartpole", 80_000, BUFFERS, {"buffer_size": 10**6}),
        "buffer-prioritized": Case(
            "dqn/cartpole", 80_000, BUFFERS, {"buffer_size": 10**6, "prioritized": True}
        ),
    },
    "scores": {"cheetah-score": Case("sac/mujoco", 0, CHEETAH)},
    "data": {
        "bc": Case("bc", 5000, OFFLINE),
        "iql": Case("iql", 1000, OFFLINE),
        "bc-memory": Case("bc", 100, (MILLION._replace(variant="10000000"),)),
        "hindsight": Case("sac/pendulum", 2000, (Entrant("jaxrl", "host"), SB3_GOALS), MAZE),
        "hindsight-bits": to_goals("dqn", 20_000, BITS, 1000),
        "hindsight-maze": to_goals("sac/pendulum", 30_000, MAZE, 2000),
    },
    "agents": {
        "ippo": Case("ppo/simple_spread", 307_200, NESTED, RAW),
        "ippo-cores": Case(
            "ppo/simple_spread", 307_200, (NESTED[0]._replace(changes=EVERY_CORE), NESTED[1]), RAW
        ),
        "ippo-zoo": Case(
            "ppo/simple_spread", 8192, ZOO, RAW | {"env": "pettingzoo:mpe2.simple_spread_v4"}
        ),
        "crowd": Case("ppo/simple_spread", 768_000, CROWDS, {"num_envs": 240}),
    },
    "suites": {
        "brax": Case("ppo/brax", 102_400, (*BRAX, PRODUCTS["brax"]), FEWER),
        "brax-quick": Case("ppo/brax_quick", 204_800, BRAX, LIKE_BRAX),
        "playground-quick": Case("ppo/playground_quick", 499_712, BRAX, LIKE_BRAX),
        "tiny-brax": Case("ppo/brax_quick", 102_400, SIMULATOR, TINY),
        "tiny-playground": Case("ppo/playground_quick", 409_600, SIMULATOR, TINY),
        "tiny-craftax": Case("ppo/craftax_quick", 40_960, SIMULATOR, TINY),
        "tiny-jumanji": Case("ppo/jumanji_quick", 409_600, SIMULATOR, TINY),
    },
    "gpu": {
        "gpu-cartpole": Case(
            "ppo/cartpole_accelerator", 20_000_000, NESTED, rehearsal={"total_steps": 262_144}
        ),
        "gpu-breakout": Case(
            "ppo/breakout_accelerator", 20_000_000, NESTED, rehearsal={"total_steps": 131_072}
        ),
        "gpu-cartpole-1024": Case(
            "ppo/cartpole", 102_400, NESTED, seeds=1024, rehearsal={"total_steps": 5_120}
        ),
        "gpu-pqn": Case(
            "pqn/minatar_accelerator",
            20_000_000,
            NESTED_PQN,
            FLAT | {"optimizer": "adam"},
            rehearsal={"total_steps": 131_072},
        ),
        "gpu-sac": Case(
            "sac/pendulum",
            2_048_000,
            NESTED_SAC,
            WIDE | PARALLEL,
            rehearsal={"total_steps": 20_480, "batch_size": 256},
        ),
        "gpu-brax": Case("ppo/brax", 4_096_000, BRAX, rehearsal=FEW | {"rollout_length": 32}),
        **{
            f"gpu-{x}": Case(f"ppo/{x}_quick", 2**21, SIMULATOR, TINY | MANY, rehearsal=FEW)
            for x in ("playground", "craftax", "jumanji")
        },
        "gpu-nature-cnn": Case("ppo/atari", 51_200, UPDATES, rehearsal=FEW_FRAMES),
        "gpu-atari": Case("ppo/atari", 204_800, WHOLE_RUNS, {"num_envs": 64}, rehearsal=FEW_FRAMES),
        "gpu-procgen": Case("ppo/procgen_easy", 262_144, WHOLE_RUNS, rehearsal=FEW_FRAMES),
        "gpu-impala-cnn": Case("ppo/procgen_easy", 65_536, UPDATES, rehearsal=FEW_FRAMES),
    },
    "mazes": {
        "maze": Case(
            "a2c/cartpole",
            3_072_000,
            (Entrant("jaxrl", "env"), Entrant("minigrid", "env", variant="farama")),
            {"env": "grid:KeyCorridorS3R3", "num_envs": 1024, "rollout_length": 100},
        ),
        "amigo": Case(
            "amigo/keycorridor_s3r3_published",
            400_000,
            (
                JAXRL,
                Entrant("host runner", "host", changes=FARAMA),
            ),
        ),
    },
    "episodes": {
        "attention": Case(
            "reinforce/seaquest",
            512,
            (
                Entrant("jaxrl", "episodes"),
                Entrant("torch", "torch_attention", "sb3"),
                Entrant("torch, tuned", "torch_attention", "sb3", variant="tuned"),
            ),
            {"num_envs": 1, "rollout_length": 512},
        ),
        "attention-memory": Case(
            "reinforce/seaquest", 10_000, (Entrant("jaxrl", "episodes"),), {"num_envs": 1}
        ),
    },
    "host": {
        "tiny-seaquest": Case(
            "a2c/atari",
            24_000,
            (Entrant("jaxrl", "host", variant="tiny"),),  # The bare pool runs inside it.
            {"network": "mlp"},
        ),
        "a2c-seaquest": Case("a2c/atari", 6_400, ATARI),
        "ppo-seaquest": Case("ppo/atari", 4_096, ATARI),
        # One published minibatch of 2,048 frames per update.
        "procgen-update": Case(
            "ppo/procgen_easy",
            6_144,
            (
                Entrant("jaxrl", "host", changes=EVERY_CORE, variant="learn"),
                Entrant("torch", "torch", "sb3"),
                Entrant("torch, tuned", "torch", "sb3", variant="tuned"),
            ),
            {"rollout_length": 32, "num_epochs": 1, "num_minibatches": 1},
        ),
        "lag": Case(
            "ppo/cartpole",
            2_560,
            (
                Entrant("jaxrl", "host", changes={"policy_lag": 1}, variant="waiting"),
                Entrant("no lag", "host", variant="waiting"),
            ),
            {"rollout_length": 32, "hidden_sizes": (256, 256), "num_epochs": 128},
        ),
        "split": Case(
            "impala/cartpole",
            1_280,
            (
                Entrant("jaxrl", "host", changes=APART, variant="delayed"),
                Entrant("no lag", "host", changes={"policy_lag": 0}, variant="delayed"),
                Entrant("one device", "host", variant="delayed"),
                Entrant("in halves", "host", changes=APART | HALVES, variant="delayed"),
            ),
            {"num_envs": 2, "rollout_length": 32},
        ),
    },
    "search": {
        "tune": Case(
            "ppo/cartpole",
            102_400,
            (
                Entrant("jaxrl", "tune"),
                Entrant("optuna over fit", "tune", variant="fit"),
                Entrant("optuna over sb3", "sb3_tune", "sb3"),
            ),
        ),
    },
    "jobs": {
        "fit": Case(
            "ppo/cartpole",
            7_000_000,
            (Entrant("jaxrl", "whole", variant="fit"), Entrant("bare train", "whole")),
        ),
        "sweep": Case(
            "ppo/cartpole",
            500_000,
            (Entrant("jaxrl", "commands", variant="sweep"), Entrant("32 commands", "commands")),
            seeds=32,
        ),
        "scaling": Case(
            "ppo/breakout",
            409_600,
            (
                Entrant("2 devices", "processes", changes={"num_devices": 2}, variant="1"),
                Entrant("2 processes", "processes", changes={"num_devices": 2}, variant="2"),
                Entrant("1 device", "processes", variant="1"),
            ),
        ),
    },
}
CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}
