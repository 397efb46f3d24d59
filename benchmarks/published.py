"""Each peer's own published settings for the tasks of the `solve` cases, under its own names.

Stable-Baselines3's and SBX's are RL Baselines3 Zoo's. The Zoo has none for MinAtar, so those are
its Atari ones. Rejax's are from the configs and benchmarks in its repository. `linear` lists the
settings that fall to 0 over the run.
"""

ZOO = {
    "cartpole": {
        "algorithm": "PPO", "steps": 100_000, "n_envs": 8, "n_steps": 32, "batch_size": 256,
        "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8, "learning_rate": 1e-3, "clip_range": 0.2,
        "linear": ["learning_rate", "clip_range"],
    },
    "acrobot": {
        "algorithm": "PPO", "steps": 1_000_000, "n_envs": 16, "n_steps": 256, "n_epochs": 4,
        "gae_lambda": 0.94, "normalize": True,
    },
    "pendulum": {"algorithm": "SAC", "steps": 20_000, "learning_rate": 1e-3},
    "cheetah": {"algorithm": "SAC", "steps": 1_000_000, "learning_starts": 10_000},
    "breakout": {
        "algorithm": "PPO", "steps": 10_000_000, "n_envs": 8, "n_steps": 128, "batch_size": 256,
        "n_epochs": 4, "ent_coef": 0.01, "learning_rate": 2.5e-4, "clip_range": 0.1,
        "linear": ["learning_rate", "clip_range"],
    },
}  # fmt: skip

_CLASSIC = {
    "algorithm": "ppo", "total_timesteps": 100_000, "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5, "num_steps": 100, "num_epochs": 5, "num_minibatches": 5,
    "learning_rate": 7.5e-4, "max_grad_norm": 0.5,
}  # fmt: skip
REJAX = {
    "cartpole": _CLASSIC,
    "acrobot": _CLASSIC | {"normalize_observations": True},
    "pendulum": {
        "algorithm": "sac", "total_timesteps": 10_000, "agent_kwargs": {"activation": "swish"},
        "num_envs": 1, "buffer_size": 10_000, "fill_buffer": 256, "batch_size": 256,
        "learning_rate": 0.01, "num_epochs": 1, "polyak": 0.98, "normalize_observations": True,
    },
    "breakout": _CLASSIC | {
        "total_timesteps": 1_000_000, "num_envs": 32, "num_steps": 32, "num_epochs": 4,
        "num_minibatches": 4, "learning_rate": 2.5674e-4, "max_grad_norm": 1, "gamma": 0.995,
    },
}  # fmt: skip
