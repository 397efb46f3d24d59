import psutil
import pytest

import jaxrl


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"env": "envpool:Seaquest-v5", "num_envs": 4096, "rollout_length": 2**17},
            r"4,096 x 131,072 rows takes 14,120.0 GiB.*lower num_envs or rollout_length",
        ),
        (
            {"hidden_sizes": [2**20] * 2},
            r"needs about 24,578.2 GiB.*learner's state takes.*lower hidden_sizes",
        ),
        (
            {"env": "envpool:Seaquest-v5", "network": "impala_cnn", "num_envs": 256}
            | {"rollout_length": 256, "microbatch_size": 2**16},
            r"a gradient step takes 3\d\d.\d GiB, so lower microbatch_size",
        ),
        ({"num_envs": 2**20, "rollout_length": 2**20}, "takes 32,768.0 GiB"),
        (
            {"env": "envpool:Seaquest-v5", "test_env": "same", "num_test_envs": 10**9},
            "environments themselves take",
        ),
        ({"test_env": "same", "num_test_envs": 10**8}, "lower num_envs, num_test_envs"),
        ({"recurrent": "gru", "recurrent_size": 10**6}, "lower hidden_sizes, recurrent_size"),
        ({"hidden_sizes": [10**12]}, "must be at most 16777216"),
        ({"hidden_sizes": [4] * 10**5}, "a list of at most 256"),
        ({"test_env_options": {"gravity": 1}}, "test_env is not; set test_env = 'same'"),
        ({"test_env": "Acrobot-v1"}, "test_env has .* but env has"),
        ({"test_env": "gymnasium:CartPole-v1"}, "need the same runner"),
        ({"test_env": "same", "test_env_options": {"gravty": 1}}, "in test_env: .*'gravity'"),
        ({"test_env": "same", "num_test_envs": 3, "num_devices": 2}, "num_test_envs = 3 does not"),
        ({"num_env_workers": 2}, "for Gymnasium environments only"),
        ({"policy_lag": 2}, "at most 1"),
        ({"env": "gym:CartPole-v1"}, "unknown env prefix 'gym'.*gymnasium"),
        ({"env": "Blackjack-v1"}, "did you mean 'gymnasium:Blackjack-v1'"),
        ({"network": "nature_cnn"}, "at least 36x36"),
    ],
)
def test_what_cannot_run_is_refused_before_compiling(fields, message, compiles):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.a2c.make_train(fields | {"total_steps": 2**40 if "num_envs" in fields else 10**6})
    assert not {"jit(run)", "jit(init)"} & set(compiles)


def test_a_cap_on_the_processs_memory_counts(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (2**30, 2**30))
    with pytest.raises(jaxrl.ConfigError, match=r"but there is 1\.0 GiB"):
        jaxrl.ppo.make_train({"num_epochs": 10**5, "total_steps": 512})
