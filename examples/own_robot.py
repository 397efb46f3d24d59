"""A MuJoCo robot of your own, with a random mass. It needs the `playground` extra."""

import zipfile

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

import jaxrl
from jaxrl.suites.playground import Playground

XML = """
<mujoco>
  <option timestep="0.05"/>
  <worldbody>
    <body>
      <joint name="rail" type="slide" axis="1 0 0" damping="3"/>
      <geom size="0.1" mass="1"/>
    </body>
  </worldbody>
  <actuator><motor joint="rail" gear="5"/></actuator>
</mujoco>
"""


class Cart(MjxEnv):
    """It is paid for staying near the middle of its rail. Only the critic sees its mass."""

    xml_path, action_size = None, 1
    mj_model = mujoco.MjModel.from_xml_string(XML)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self) -> None:
        super().__init__(ConfigDict({"ctrl_dt": 0.05, "sim_dt": 0.05, "episode_length": 60}))
        self._mjx_model = mjx.put_model(self.mj_model, impl="jax")

    def reset(self, key: jax.Array) -> State:
        place = jax.random.uniform(key, (1,), minval=-1)
        return self.look(mjx.make_data(self.mjx_model).replace(qpos=place))

    def step(self, state: State, action: jax.Array) -> State:
        return self.look(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))

    def look(self, data: mjx.Data) -> State:
        seen = {"state": jnp.concatenate([data.qpos, data.qvel])}
        seen["privileged_state"] = self.mjx_model.body_mass[1:]
        near = jnp.exp(-5 * jnp.abs(data.qpos[0]))
        return State(data, seen, near, jnp.zeros(()), {"reward/near": near}, {})


def vary_mass(model: mjx.Model, keys: jax.Array) -> tuple[mjx.Model, mjx.Model]:
    """A randomiser returns the model with a batch in some arrays, and the axis of each."""
    scales = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=0.5, maxval=2))(keys)
    axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
    return model.replace(body_mass=scales * model.body_mass), axes


env = Playground(Cart(), randomizer=vary_mass, action_repeat=2)
config = jaxrl.ppo.Config(total_steps=30_000, squash_actions=True, learning_rate=1e-3, gamma=0.9)
result = jaxrl.fit(config, "runs/cart", env=env)
print(f"return {result.metrics['info/reward/near'][-3:].mean():.1f} of at most 60")

# The export takes only what the actor sees. To the right of the middle, it pushes left.
jaxrl.export(result.policy, "cart.zip", greedy=True)
act = jax.export.deserialize(zipfile.ZipFile("cart.zip").read("act")).call
force, _ = act({"state": jnp.array([0.5, 0.0])}, (), jax.random.PRNGKey(0))
assert -1 <= force[0] < 0
