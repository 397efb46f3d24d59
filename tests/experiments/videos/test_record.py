import av
import gymnasium
import jax
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl.cli import main
from jaxrl.core.records import Context
from jaxrl.envs.making import make_env
from jaxrl.experiments.videos import overlays, scenes
from tests.helpers import KEY, assert_close
from tests.hosted import Probe

ATTENTION = {"network": "attention", "attention_width": 8, "attention_heads": 2}


def random_policy(env, **changes):
    config = jaxrl.a2c.Config(**{"hidden_sizes": (), "shared_network": True} | changes)
    agent = config._build(Context(make_env(env, {}).spec))
    like = jax.eval_shape(agent.init, KEY).params
    return agent.actor.policy(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like))


@pytest.mark.parametrize(
    ("env", "size"),
    [
        ("CartPole-v1", (280, 400)),
        ("Breakout-MinAtar", (10, 10)),
        ("grid:DoorKey-5x5", (160, 160)),
        ("envpool:Seaquest-v5", (210, 160)),
        ("envpool:StarpilotEasy-v0", (64, 64)),
        ("gymnasium:CartPole-v1", (400, 600)),
        (lambda: gymnasium.make("CartPole-v1", render_mode="rgb_array"), (400, 600)),
    ],
)
def test_every_kind_of_environment_gives_moving_pictures(env, size):
    recording = jaxrl.record(random_policy(env), env, KEY, num_episodes=9, max_steps=12)
    assert (recording.frames.shape, recording.frames.dtype) == ((13, *size, 3), np.uint8)
    assert (recording.frames[0] != recording.frames[1:]).any()
    assert (recording.attention, recording.goals) == (None, None)


@pytest.mark.parametrize(
    ("env", "seen", "colour", "side"),
    [
        ("CartPole-v1", [0, 0, 0.2, 0], scenes._LIMB, 1),
        ("Pendulum-v1", [0, 1, 0], scenes._LIMB, -1),
        ("Acrobot-v1", [0, 1, 1, 0, 0, 0], scenes._LIMB, 1),
        ("MountainCar-v0", [-1, 0], scenes._BODY, -1),
        ("MountainCarContinuous-v0", [0.4, 0], scenes._BODY, 1),
    ],
)
def test_classic_control_leans_the_way_that_gymnasium_draws_it(env, seen, colour, side):
    adapted = make_env(env, {})
    picture = scenes.painter_of(adapted.spec, adapted.env)(np.float32(seen))
    assert side * (np.nonzero((picture == colour).all(-1))[1].mean() - 200) > 5


def test_each_head_gets_a_panel_that_glows_where_it_looks():
    maps = np.zeros((2, 2, 4))
    maps[0, 0, 3] = maps[1, 1, 0] = 1
    picture = overlays.compose(np.zeros((100, 200, 3), np.uint8), maps, None)
    lit = (picture[..., 0] > 0) & (picture[..., 2] == 0)
    expected = np.zeros((100, 3 * 200 + 8), bool)
    expected[:50, 354:404] = expected[50:, 408:458] = True
    assert (lit == expected).all()


@pytest.mark.slow
def test_the_command_writes_a_gif_an_mp4_and_the_maps(tmp_path, monkeypatch, capsys):
    fields = {"env": "Catch-bsuite", "attention_strides": [1], "rollout_length": 9, **ATTENTION}
    jaxrl.fit(jaxrl.reinforce.Config(total_episodes=1, num_envs=1, **fields), tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert main(["record", "run", "--num-episodes", "2", "--arrays", "all.npz"]) == 0
    assert main(["record", "run", "--max-steps", "4", "-o", "short.mp4"]) == 0

    arrays, gif = np.load("all.npz"), Image.open("policy.gif")
    assert np.flatnonzero(arrays["first"]).tolist() == [0, 10]
    assert np.flatnonzero(arrays["rewards"]).tolist() == [9, 19]
    assert_close(arrays["attention"].sum((2, 3)), np.ones((20, 2)))
    assert (gif.n_frames, gif.size) == (20, (3 * 100 + 8, 200))
    with av.open("short.mp4") as video:
        assert [(x.width, x.height) for x in video.decode(video=0)] == [gif.size] * 5

    for flags in ("-o x.avi", "--fps 0", "--max-steps 0", "--arrays x.txt", "-o no/x.gif"):
        assert main(["record", "run", *flags.split()]) == 2
    assert main(["plot", "run", "--goals"]) == 2
    assert "AMIGo" in capsys.readouterr().err


@pytest.mark.parametrize("env", ["Reacher-misc", Probe])
def test_an_environment_that_cannot_render_says_so(env):
    with pytest.raises(jaxrl.ConfigError, match=r"env cannot be rendered .* render_mode"):
        jaxrl.record(random_policy(env), env, KEY)
