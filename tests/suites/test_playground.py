"""What Playground's tasks are told: their time limit, their backend and their room for contacts."""

import types

import jax
import jax.numpy as jnp
import mujoco
import pytest
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import MjxEnv, State, registry

import jaxrl
from jaxrl.envs.making import make_env
from jaxrl.suites import playground
from tests.helpers import KEY

BALL = """
<mujoco><worldbody>
  <geom type="plane" size="1 1 1"/><body pos="0 0 0.09"><freejoint/><geom size="0.1"/></body>
</worldbody></mujoco>
"""


def defaults():
    clock = {"ctrl_dt": 0.002, "sim_dt": 0.002, "episode_length": 8, "action_repeat": 1}
    return ConfigDict(clock | {"impl": "jax", "naconmax": 2})


class Clocked(MjxEnv):
    """Shows how much of the episode has gone, by a clock like AlohaHandOver's."""

    xml_path, action_size, mj_model, mjx_model = None, 1, None, None

    def reset(self, key):
        return State(None, jnp.zeros(1), 0.0, 0.0, {}, {"_steps": 0})

    def step(self, state, action):
        steps = state.info["_steps"] + self._config.action_repeat
        return state.replace(obs=steps[None] / self._config.episode_length, info={"_steps": steps})


class Ball(MjxEnv):
    """Rests on the floor, and shows the room for contacts that its reset and its step have."""

    xml_path, action_size = None, 1
    mj_model = mujoco.MjModel.from_xml_string(BALL)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self):
        super().__init__(defaults())
        self._mjx_model = mjx.put_model(self.mj_model, impl="warp")

    def data(self):
        return mjx.make_data(self.mj_model, impl="warp", naconmax=4, naccdmax=2, njmax=8)

    def reset(self, key):
        return self.step(State(self.data(), None, 0.0, 0.0, {}, {}), None)

    def step(self, state, action):
        warp = state.data._impl
        return state.replace(
            obs=jnp.float32([warp.naconmax, len(warp.contact__dist), warp.naccdmax])
        )


@pytest.fixture
def clocked(monkeypatch):
    monkeypatch.setitem(registry.dm_control_suite._envs, "Clocked", Clocked)
    monkeypatch.setitem(registry.dm_control_suite._cfgs, "Clocked", defaults)
    return "playground:Clocked"


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"episode_length": 2}, [0.5, 1]),
        ({"episode_length": 4, "action_repeat": 2}, [0.5, 1]),
        ({"episode_length": 2, "clock_length": 8}, [0.125, 0.25]),
    ],
)
def test_a_tasks_own_clock_follows_the_time_limit(is_named, options, shown, clocked):
    env = make_env(clocked if is_named else Clocked(defaults()), options)._one
    state, first = env.step(env.reset(KEY)[0], jnp.zeros(1), KEY)
    second = env.step(state, jnp.zeros(1), KEY)[1]
    assert [x.observation.item() for x in (first, second)] == shown
    assert (first.truncated, second.truncated) == (False, True)


def test_the_backend_is_the_configs_and_never_the_devices(clocked, monkeypatch):
    def on(platform):
        client = types.SimpleNamespace(platform_version=platform)
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(client=client)])

    on("PJRT C API\ncuda 13000")
    assert playground.make("Clocked").env._config.impl == "jax"
    assert playground.make("Clocked", impl="warp").env._config.impl == "warp"
    on("PJRT C API\nrocm 70000")
    with pytest.raises(jaxrl.ConfigError, match="NVIDIA's GPUs and on CPUs only"):
        playground.make("Clocked", impl="warp")


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "count", "room"), [(1, 2, 4), (1, 5, 10), (3, 5, 30)])
def test_warp_has_room_for_the_contacts_of_every_world_of_every_run(runs, count, room):
    env = make_env(Ball(), {"contacts_per_world": 2})

    def run(keys):
        state, first = env.reset(keys)
        after = env.step(state, first.last, jnp.zeros((count, 1)), keys)[1]
        return jnp.stack([first.observation, after.observation])

    seen = jax.jit(jax.vmap(run))(jax.random.split(KEY, (runs, count)))
    assert (seen == jnp.array([room, room, room // 2])).all()


@pytest.mark.slow
def test_data_whose_room_cannot_grow_is_refused():
    task = Ball()
    data = task.data()
    task.data = lambda: data
    env = make_env(task, {"contacts_per_world": 2})
    with pytest.raises(jaxrl.ConfigError, match="room for 4 contacts on Warp, and 3 worlds need 6"):
        jax.eval_shape(env.reset, jax.random.split(KEY, 3))


def test_playgrounds_own_tasks_keep_their_room_for_each_world():
    assert playground._contacts_per_world("Go1JoystickFlatTerrain") == 4
    assert playground._contacts_per_world("AlohaHandOver") == 24
    assert playground._contacts_per_world("CartpoleBalance") == 0
