"""Your own torso and optimiser. jaxrl adds the recurrent core and the two heads."""

import flax.linen as nn
import jax
import optax

import jaxrl


class Torso(nn.Module):
    @nn.compact
    def __call__(self, observations: jax.Array) -> jax.Array:
        return nn.gelu(nn.LayerNorm()(nn.Dense(32)(observations)))


if __name__ == "__main__":
    config = jaxrl.load_config("a2c/cartpole", total_steps=100_000, recurrent="gru")
    jaxrl.tune_cpu(config)
    jaxrl.fit(config, "runs/own-network", network=Torso(), optimizer=optax.adamw(2e-3))

    # A run folder holds no code, so the network is passed again.
    policy = jaxrl.load_policy("runs/own-network", network=Torso())
    print(f"return {jaxrl.evaluate(policy, config.env, jax.random.key(1)).returns.mean():.1f}")
