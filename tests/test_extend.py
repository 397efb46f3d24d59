import dataclasses
from functools import partial

import jax
import pytest

import jaxrl
from jaxrl import extend, ops
from tests.helpers import KEY, assert_close, small, untimed
from tests.hosted import Probe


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
    with pytest.raises(jaxrl.ConfigError, match="import its Config first"):
        jaxrl.load_config({"algorithm": "undefined"})
    with pytest.raises(jaxrl.ConfigError, match=r"value_coef is -1, but must be at least 0"):
        Config(value_coef=-1)
    mean = {"algorithm": "averaged", "loss": lambda _, rollout: {"loss": rollout.values.mean()}}
    with pytest.raises(jaxrl.ConfigError, match="do not take means"):
        extend.make_train(type("Averaged", (extend.Config,), mean)())(KEY)
