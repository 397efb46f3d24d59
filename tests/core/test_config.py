import codecs
import dataclasses
import pickle

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.core.config.loading import to_toml
from jaxrl.core.config.settings import Role, with_role

TOML = 'algorithm = "ppo"\n# café\ntotal_steps = 1e6\n[env_options]\ngravity = 5.0\n'


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"learnig_rate": 1}, "'learnig_rate'; did you mean 'learning_rate'"),
        ({"activation": "Relu"}, "activation 'Relu'; did you mean 'relu'"),
        ({"recurrent": "transformer"}, "choose from none, lstm, gru"),
        ({"gamma": 1.5}, "gamma is 1.5, but must be at most 1"),
        ({"gamma": "0.9"}, "gamma is '0.9', but must be a number"),
        ({"learning_rate": np.nan}, "learning_rate is nan, but must be a finite number"),
        ({"learning_rate": np.inf}, "learning_rate is inf, but must be a finite number"),
        ({"max_grad_norm": 0}, r"above 0 \(inf turns it off\)"),
        ({"num_envs": 0}, "num_envs is 0, but must be at least 1"),
        ({"num_envs": 2.5}, "num_envs is 2.5, but must be a whole number"),
        ({"num_envs": True}, "num_envs is True, but must be a whole number"),
        ({"seed": -1}, "seed is -1, but must be at least 0"),
        ({"shared_network": 1}, "shared_network is 1, but must be true or false"),
        ({"hidden_sizes": 64}, r"hidden_sizes is 64, but must be a list .*\[64, 64\]"),
        ({"hidden_sizes": [64, 0]}, "hidden_sizes is 0, but must be at least 1"),
        ({"env_options": []}, "env_options is .*must be a table"),
        ({"env": object()}, r"make_train\(config, env=...\)"),
        ({"total_steps": 10}, r"total_steps = 10 is less than one update.*at least (512|320|128)"),
        ({"total_steps": 1e15}, "total_steps .* more gradient steps than"),
        ({"num_devices": 3}, "make num_envs a multiple of num_devices"),
    ],
)
def test_a_bad_setting_names_the_field_and_a_fix(algorithm, fields, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        algorithm.Config(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_minibatches": 7}, "does not divide the 512 rows.*try num_minibatches = 8"),
        ({"num_minibatches": 8, "recurrent": "gru"}, "the 4 environments.*num_minibatches = 4"),
        ({"recurrent": "gru", "num_devices": 2}, "on each device; try num_minibatches = 2"),
        ({"num_minibatches": 512}, "one row per minibatch"),
    ],
)
def test_minibatches_must_divide(fields, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.ppo.Config(**fields)


def test_a_config_is_a_frozen_plain_value(algorithm):
    config = algorithm.Config(total_steps=1e6, num_envs=np.int64(8), gamma=1, hidden_sizes=[3])
    assert [type(x) for x in (config.total_steps, config.num_envs, config.gamma)] == [
        int,
        int,
        float,
    ]
    assert config.hidden_sizes == (3,)
    assert {config: 1}[pickle.loads(pickle.dumps(config))] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.gamma = 0.5


def test_a_traced_value_points_to_train(algorithm):
    with pytest.raises(jaxrl.ConfigError, match=r"gamma is a traced value.*train\(key"):
        jax.jit(lambda gamma: algorithm.Config(gamma=gamma).gamma)(0.5)


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode(),
        codecs.BOM_UTF8 + TOML.encode(),
        TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        TOML.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["clean", "bom", "crlf", "utf-16"],
)
def test_files_read_alike_however_they_were_saved(tmp_path, data):
    (tmp_path / "c.toml").write_bytes(data)
    expected = jaxrl.ppo.Config(total_steps=1_000_000, env_options={"gravity": 5.0})
    assert jaxrl.load_config(tmp_path / "c.toml") == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'algorithm = "ppo"\ngamma = 0,9\n', "not valid TOML.*line 2"),
        (TOML.encode("latin-1"), "line 2, is not UTF-8"),
        (b"gamma = 0.9", "algorithm is missing"),
        (b'algorithm = "pppo"', "did you mean 'ppo'"),
        (b'algorithm = "ppo"\nformat_version = 3', "upgrade jaxrl"),
        (b"#" * 1_000_001, "over 1 MB"),
    ],
    ids=["syntax", "encoding", "no algorithm", "algorithm", "version", "size"],
)
def test_a_bad_file_names_the_cause(tmp_path, data, message):
    (tmp_path / "c.toml").write_bytes(data)
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.load_config(tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a2c/cartpol", "did you mean 'a2c/cartpole'"),
        ("missing.toml", "does not exist"),
        (".", "is a folder"),
        (3, "must be a Config, a dict"),
    ],
)
def test_a_bad_source_names_the_cause(source, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.load_config(source)


def test_a_stored_config_reads_back_equal(tmp_path):
    config = jaxrl.load_config("a2c/salina", seed=7)
    (tmp_path / "c.toml").write_text(to_toml(config))
    assert jaxrl.load_config(tmp_path / "c.toml") == config


def test_a_setting_keeps_its_roles_when_it_is_declared_again_unless_it_names_others():
    assert "total_steps" in with_role(jaxrl.reinforce.Config, Role.MAY_CHANGE | Role.TASK)
    assert "activation" in with_role(jaxrl.ppo.Config, Role.OF_NETWORK)
    assert "activation" not in with_role(jaxrl.sac.Config, Role.OF_NETWORK)
