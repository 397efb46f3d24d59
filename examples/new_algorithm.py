"""A new algorithm in one loss: advantage-weighted regression, on fresh rollouts.

It copies the actions that turned out better than the critic expected (Peng et al., 2019).
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

import jaxrl
from jaxrl import extend, ops


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(extend.Config):
    algorithm = "awr"

    # New defaults for settings that every algorithm has.
    num_envs: int = 16
    rollout_length: int = 32
    num_epochs: int = 4
    learning_rate: float = 3e-3
    entropy_coef: float = 0.0
    normalize_returns: bool = True

    temperature: float = extend.setting(0.5, "Lower copies only the best actions.", above=0)
    gae_lambda: float = extend.setting(0.95, "Decay of the advantages.", at_least=0, at_most=1)

    def loss(self, rollout: extend.Rollout) -> dict[str, jax.Array]:
        valid, values = rollout.valid, rollout.values[:-1]
        # jaxrl.ops takes one environment's rollout, so map over the second axis.
        estimate = jax.vmap(partial(ops.generalized_advantages, lambda_=self.gae_lambda), 1, 1)
        advantages = estimate(rollout.rewards, rollout.discounts, rollout.values, valid)
        weights = jnp.minimum(jnp.exp(advantages / self.temperature), 20.0)

        policy_loss = -weights * rollout.log_probs
        value_loss = ops.value_loss(values, values + advantages, valid)
        entropy = rollout.distribution.entropy()
        total = policy_loss + value_loss - self.entropy_coef * entropy
        return {"loss": total, "weight": weights, "entropy": entropy}


if __name__ == "__main__":
    # Two devices and checkpoints. For the host runner, set env="gymnasium:CartPole-v1".
    config = Config(total_steps=200_000, num_devices=2)
    jaxrl.tune_cpu(config)
    jaxrl.fit(config, "runs/awr")
    scores = jaxrl.evaluate(jaxrl.load_policy("runs/awr"), config.env, jax.random.key(1))
    print(f"return {scores.returns.mean():.1f}")
