import dataclasses
import typing
from functools import partial

import jax
import pytest

import jaxrl
from jaxrl import extend, ops
from jaxrl.cli.flags import parse_config
from jaxrl.cli.parsing import Parser
from jaxrl.core.config.loading import to_toml
from tests.helpers import KEY, assert_close, small, untimed
from tests.hosted import Probe
from tests.runs.folders import read_csv


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.Config):
    """A2C again, written against the public names."""

    algorithm = "again"
    value_coef: float = extend.setting(0.5, "Weight of the value loss.", at_least=0)

    def loss(self, rollout):
        estimate = jax.vmap(partial(ops.generalized_advantages, lambda_=1.0), 1, 1)
        advantages = estimate(rollout.rewards, rollout.discounts, rollout.values, rollout.valid)
        values = rollout.values[:-1]
        error = 2 * ops.value_loss(values, values + advantages)
        drift = abs(rollout.log_probs - rollout.old_log_probs)
        return {"loss": self.value_coef * error - rollout.log_probs * advantages, "drift": drift}


def like(config, **changes):
    fields = dataclasses.asdict(config)
    return Config(**{x.name: fields.get(x.name, 1) for x in dataclasses.fields(Config)} | changes)


@pytest.mark.slow
@pytest.mark.parametrize("env", [None, Probe], ids=["compiled", "host"])
def test_a_loss_gets_both_runners_devices_and_checkpoints(env, tmp_path):
    config = small(jaxrl.a2c, normalize_returns=True, normalize_observations=True)
    expected = jaxrl.a2c.make_train(config, env=env)(KEY)
    ours = jaxrl.fit(like(config, num_devices=2), tmp_path, env=env)
    assert_close(jaxrl.load_policy(tmp_path).params, expected.policy.params, 1e-4)
    assert ours.metrics.pop("drift").max() < 1e-6
    assert_close(
        untimed(ours.metrics), {k: expected.metrics[k] for k in untimed(ours.metrics)}, 1e-4
    )
    assert jaxrl.load_config(tmp_path / "config.toml") == like(config, num_devices=2)


def test_each_epoch_is_a_gradient_step():
    result = extend.make_train(like(small(jaxrl.a2c), num_epochs=3))(KEY, value_coef=0.1)
    assert result.state.learner.optimizer_state[1][1].count == 12
    assert result.metrics["drift"][0] > 1e-5


def test_mistakes_are_explained():
    with pytest.raises(jaxrl.ConfigError, match="must be a new one-word name"):
        type("Taken", (extend.Config,), {"algorithm": "ppo"})
    with pytest.raises(jaxrl.ConfigError, match="import its file first, or give --import"):
        jaxrl.load_config({"algorithm": "undefined"})
    with pytest.raises(jaxrl.ConfigError, match=r"value_coef is -1, but must be at least 0"):
        Config(value_coef=-1)
    mean = {"algorithm": "averaged", "loss": lambda _, rollout: {"loss": rollout.values.mean()}}
    with pytest.raises(jaxrl.ConfigError, match="do not take means"):
        extend.make_train(type("Averaged", (extend.Config,), mean)())(KEY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Derived(extend.Config):
    algorithm = "derived"
    temperature: float = 1.0
    betas: tuple[float, ...] = extend.setting((0.9, 0.99), "Decays.", at_most=1)
    limit: float | None = extend.setting(None, "A limit, if any.", above=0)
    mode: typing.Literal["soft", "hard"] = "soft"

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "beta", self.invert(self.temperature))
        assert self.gamma > 0.5

    def invert(self, x):
        return 1 / x

    def loss(self, rollout):
        return {"loss": rollout.log_probs, "beta": self.beta + 0 * rollout.rewards}


class Branching(Derived):
    algorithm = "branching"

    def invert(self, x):
        return 1 / x if x > 1 else 1.0


TINY = {"total_steps": 8, "num_envs": 1, "rollout_length": 8, "hidden_sizes": ()}


@pytest.mark.slow
def test_each_run_gets_what_follows_from_its_own_settings(tmp_path):
    train, values = extend.make_train(Derived(**TINY)), jax.numpy.array([1.0, 4.0])
    assert_close(
        jax.vmap(lambda x: train(KEY, temperature=x))(values).metrics["beta"].T[0], 1 / values
    )
    found = jaxrl.sweep(Branching(**TINY), tmp_path, vary={"temperature": [1, 4]}, eval_episodes=1)
    for member in found.members:
        assert_close(read_csv(member.run_dir)["beta"], 1 / member.settings["temperature"])


def test_a_traced_setting_may_be_checked_but_not_branched_on():
    train = extend.make_train(Branching(**TINY))
    assert jax.eval_shape(lambda x: train(KEY, gamma=x), 0.9).metrics["beta"].shape == (1,)
    with pytest.raises(jaxrl.ConfigError, match="works something out from temperature"):
        train(KEY, temperature=2.0)


def test_settings_of_other_types_are_checked_and_stored(tmp_path):
    for config in (Derived(), Derived(betas=[0.5], limit=2, mode="hard")):
        (tmp_path / "config.toml").write_text(to_toml(config))
        assert jaxrl.load_config(tmp_path / "config.toml") == config
    flags = [str(tmp_path / "config.toml"), "--limit", "none", "--betas", "0.1,0.2"]
    assert parse_config(Parser(), flags)[0] == Derived(betas=(0.1, 0.2), mode="hard")
    for fields, message in [
        ({"betas": (0.5, 2.0)}, "betas is 2.0, but must be at most 1"),
        ({"limit": -1}, "limit is -1, but must be above 0"),
        ({"mode": "sof"}, "did you mean 'soft'"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            Derived(**fields)
    fields = {"algorithm": "odd", "__annotations__": {"shape": object}, "shape": abs}
    odd = dataclasses.dataclass(frozen=True)(type("Odd", (extend.Config,), fields))
    with pytest.raises(jaxrl.ConfigError, match="shape cannot be stored"):
        to_toml(odd())


@pytest.mark.parametrize(
    ("base", "body", "message"),
    [
        (Config, {"loss": None}, "algorithm is 'again', but must be a new"),
        (Config, {"algorithm": "plain", "learning_rate": 0.5}, "learning_rate would be ignored"),
        (jaxrl.ppo.Config, {"gamma": 0.5}, "gamma would be ignored"),
        (jaxrl.ppo.Config, {"loss": None}, "has a loss, which ppo would never call"),
    ],
)
def test_a_subclass_that_would_not_act_as_written_is_refused(base, body, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        type("Child", (base,), body)()
