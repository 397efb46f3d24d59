import dataclasses
import json

import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import extend
from jaxrl.cli import main
from jaxrl.feeds import Buffer
from jaxrl.training import setup
from jaxrl.training.data.reading import read_dataset
from tests.algorithms.off_policy.variants import Choice, Dial, tiny
from tests.envs.toys import toy
from tests.helpers import KEY, STORED, Memory, assert_close, assert_same, small

SMALL = {"hidden_sizes": (16,), "batch_size": 32, "learning_rate": 0.02}


def episode(observations, actions, rewards=None, ends=True):
    last = np.arange(len(actions)) == len(actions) - 1
    rewards = np.zeros(len(actions)) if rewards is None else rewards
    fields = {"observations": np.float32(observations), "actions": actions, "rewards": rewards}
    return fields | {"terminations": last & ends, "truncations": last & (not ends)}


PAIR = [episode([[0], [1], [2]], [0, 1], [1, 2]), episode([[3], [4]], [2], [5], ends=False)]


@pytest.mark.parametrize("room", [2**20, 0], ids=["on the device", "streamed"])
def test_a_dataset_gives_its_steps_and_only_a_termination_ends_their_value(room):
    dataset, spec = read_dataset(PAIR, None, room)
    batch = jax.jit(lambda x: x.sample(Buffer(0, 0.5, 2), KEY, 256))(dataset)
    columns = (batch.observation[..., 0], batch.action, batch.reward, batch.discount)
    rows = np.stack([*columns, batch.next_observation[..., 0]], -1)[batch.valid]
    assert np.unique(rows, axis=0).tolist() == [[0, 0, 2, 0, 0], [1, 1, 2, 0, 0], [3, 2, 5, 0.5, 4]]
    assert spec.action.size == 3 and bool(jax.tree.leaves(dataset.stored.rows.action)) == bool(room)
    assert_close(tuple(dataset.statistics), (5, np.float32([2]), np.float32([2])))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.ones((2, 4))}, "lacks the final one"),
        ({"observations": np.ones((3, 5))}, r"shape \(5,\), but their space has \(4,\)"),
        ({"observations": [[1] * 4, [1], [1]]}, "no array of numbers"),
        ({"actions": [[3.0]]}, r"actions have shape \(1, 1\), but its rewards need 2 rows"),
        (
            {"actions": [[3.0], [10.1]]},
            "10.1 at step 1, outside their space, which is from 2.0 to 10",
        ),
        ({"rewards": [0, np.nan]}, "rewards have nan at step 1"),
        ({"truncations": [True, False]}, "truncations are true at step 0 of 2"),
        ({"terminations": [True]}, "2 rewards, but terminations of shape"),
        ({"rewards": None}, r"lacks \['rewards'\]"),
    ],
)
def test_a_bad_episode_is_named_with_its_cause(changes, message):
    good = episode(np.ones((3, 4)), [[2.0], [10.0]])
    bad = {name: x for name, x in (good | changes).items() if x is not None}
    with pytest.raises(jaxrl.ConfigError, match=f"in episode 1 of dataset: .*{message}"):
        jaxrl.bc.make_train({}, env=Dial(), dataset=[good, bad, good])


@pytest.mark.parametrize(
    ("config", "dataset", "message"),
    [
        ({"algorithm": "bc"}, None, "bc needs a dataset"),
        ({"algorithm": "bc"}, [], "a list of some episodes"),
        ({"algorithm": "bc", "dataset": "data.npz"}, None, "must be like 'minari:"),
        ({"algorithm": "bc", "dataset": "minari:arm/b-v0"}, None, "minari download arm/b-v0"),
        ({"algorithm": "bc", "env": "CartPole-v1"}, PAIR, "in episode 0 of dataset"),
        ({"algorithm": "iql", "buffer_size": 9}, PAIR, "buffer_size has no effect"),
        ({"algorithm": "td3_bc"}, PAIR, "needs continuous ones"),
        ({"algorithm": "dqn", "demonstrations": 0.5}, None, "demonstrations needs a dataset"),
        ({"algorithm": "dqn"}, PAIR, "set demonstrations = 0.5"),
        ({"algorithm": "ppo"}, PAIR, "would never draw from dataset"),
    ],
)
def test_a_run_and_a_dataset_that_do_not_go_together_are_refused(config, dataset, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        extend.make_train(config, dataset=dataset)


@pytest.fixture(autouse=True)
def _own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.mark.slow
def test_images_and_any_actions_come_back_exactly_from_minari_and_are_cloned():
    seen = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8), cue=spaces.Discrete(3, start=1)
    )
    taken = spaces.Tuple(
        [spaces.Box(2, 4, (2,)), spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]
    )
    env = toy(observation_space=seen, action_space=taken)
    teacher = jaxrl.a2c.make_train(small(jaxrl.a2c, 1), env=env)(KEY).policy
    episodes = jaxrl.collect(teacher, env, KEY, num_episodes=3, dataset="toy/first-v0")
    given, stored = (
        read_dataset(x, teacher.spec, 2**30)[0] for x in (episodes, "minari:toy/first-v0")
    )
    assert_same(given, stored)
    assert_same(
        stored.stored.rows.observation["image"][0, :9],
        episodes[0]["observations"]["image"].reshape(9, -1),
    )
    with pytest.raises(jaxrl.ConfigError, match="already; choose another name"):
        jaxrl.collect(teacher, env, KEY, dataset="minari:toy/first-v0")

    action = (np.tile([2.5, 4.0], (8, 1)), np.full(8, -1), np.tile([1, 0], (8, 1)))
    config = jaxrl.bc.Config(total_steps=300, **SMALL | {"learning_rate": 0.003})
    policy = jaxrl.bc.make_train(
        config, env=env, dataset=[x | {"actions": action} for x in episodes]
    )(KEY).policy
    first = jax.tree.map(lambda x: x[0], episodes[0]["observations"])
    assert_close(
        policy.act(first, policy.initial_carry(), KEY, greedy=True)[0],
        tuple(x[0] for x in action),
        0.1,
    )


@pytest.mark.slow
def test_the_commands_collect_train_resume_and_sweep_and_open_no_env_of_the_datasets(
    tmp_path, capsys
):
    assert (
        main(
            ["collect", str(STORED / "format_1_sac"), "--episodes", "2", "--dataset", "swing/a-v0"]
        )
        == 0
    )
    assert "saved 2 episodes, of 400 steps" in capsys.readouterr().out
    flags = [
        "iql",
        "--dataset",
        "minari:swing/a-v0",
        "--hidden-sizes",
        "8",
        "--critic-sizes",
        "8",
        "--num-logs",
        "2",
    ]
    assert main(["train", *flags, "--total-steps", "20", "--run-dir", str(tmp_path / "a")]) == 0
    assert main(["train", str(tmp_path / "a"), "--total-steps", "40", "--num-devices", "2"]) == 0
    assert main(["eval", str(tmp_path / "a"), "--env", "Pendulum-v1", "--episodes", "2"]) == 0
    sweep = [
        "sweep",
        *flags,
        "--total-steps",
        "20",
        "--seeds",
        "2",
        "--run-dir",
        str(tmp_path / "b"),
    ]
    assert main(sweep) == 2 and "needs an env to play" in capsys.readouterr().err
    assert main([*sweep, "--env", "gymnasium:Pendulum-v1", "--eval-episodes", "1"]) == 0
    search = [
        "--search",
        "expectile=uniform(0.6,0.9)",
        "--trials",
        "2",
        "--rounds",
        "1",
        "--final-seeds",
        "0",
    ]
    assert (
        main(
            [
                "tune",
                *flags,
                "--total-steps",
                "20",
                *search,
                "--rank-by",
                "min:loss",
                "--run-dir",
                str(tmp_path / "c"),
            ]
        )
        == 0
    )

    path = tmp_path / "minari/swing/a-v0/data/metadata.json"
    path.write_text(
        json.dumps({k: x for k, x in json.loads(path.read_text()).items() if k != "action_space"})
    )
    assert (
        main(["train", *flags]) == 2 and "would run the code of the env" in capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_run_is_the_same_when_stopped_mapped_or_streamed(tmp_path, monkeypatch):
    config = jaxrl.iql.Config(total_steps=12, critic_sizes=(8,), **SMALL)
    whole = jaxrl.fit(config, tmp_path / "a", dataset=PAIR).policy.params
    jaxrl.fit(config, tmp_path / "b", dataset=PAIR, callback=lambda _, run: run.stop())
    assert_same(jaxrl.fit(config, tmp_path / "b", dataset=PAIR).policy.params, whole)
    monkeypatch.setattr(setup, "_DATA_SHARE", 0)
    many = jax.vmap(jaxrl.iql.make_train(config, dataset=PAIR))(
        jax.vmap(jax.random.key)(np.arange(2))
    )
    assert_close(jax.tree.map(lambda x: x[0], many.policy.params), whole, 1e-4)
    assert many.metrics["step"][0].tolist() == list(range(1, 13))


class Corridor(extend.Env):
    """From place 0, the goal is at 6. A step's sign says which way to go."""

    observation_space, time_limit = spaces.Box(0, 1, (7,)), 8

    def __init__(self, is_discrete):
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(-1, 1, (1,))

    def reset(self, key):
        return (0, 0), extend.TimeStep(jax.nn.one_hot(0, 7))

    def step(self, state, action, key):
        place, time = jax.numpy.maximum(state[0] + 2 * (action.sum() > 0) - 1, 0), state[1] + 1
        return (place, time), extend.TimeStep(
            jax.nn.one_hot(place, 7), place == 6, False, place == 6, time == 8
        )


def walk(places, is_discrete):
    way = np.diff(places) > 0
    actions = way.astype(int) if is_discrete else (1.6 * way - 0.8)[:, None]
    return episode(np.eye(7)[places], actions, np.equal(places[1:], 6) * 1.0, places[-1] == 6)


@pytest.mark.slow
@pytest.mark.parametrize("is_discrete", [True, False])
def test_iql_joins_parts_of_the_way_and_bc_does_not(is_discrete):
    parts = [[0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6]] + [[5, 4, 3, 2], [3, 2, 1, 0]] * 3
    own = {"env": Corridor(is_discrete), "dataset": [walk(x, is_discrete) for x in parts]}
    greed = {"expectile": 0.9, "advantage_weight": 10}
    iql = jaxrl.iql.Config(
        **greed, total_steps=1500, gamma=0.8, tau=0.05, critic_sizes=(32,), **SMALL
    )
    for config, wanted in ((iql, 1), (jaxrl.bc.Config(total_steps=200, **SMALL), 0)):
        policy = extend.make_train(config, **own)(KEY).policy
        assert (
            jaxrl.evaluate(policy, own["env"], KEY, num_episodes=1, greedy=True).returns == wanted
        )


@pytest.mark.slow
def test_td3_bc_leans_from_the_datas_mean_action_toward_the_best():
    taken = np.linspace(2, 10, 64)[:, None]
    dataset = [episode(np.eye(4)[[0] * 65], taken, 1 - np.square((taken[:, 0] - 8) / 4))]
    config = jaxrl.td3_bc.Config(total_steps=600, gamma=0.0, critic_sizes=(32,), **SMALL)
    train = jaxrl.td3_bc.make_train(config, env=Dial(), dataset=dataset)
    policies = jax.vmap(lambda x: train(KEY, value_weight=x))(np.float32([0, 1])).policy
    actions = jax.vmap(lambda x: x.act(np.eye(4)[0], x.initial_carry(), KEY)[0][0])(policies)
    # With Q = 1 - (u - 0.5)² of a unit action u, the loss is least where u = (0.5 - u) / Q.
    assert_close(actions, np.float32([6, 6 + 4 * 0.257]), 0.05)


@pytest.mark.slow
def test_a_recurrent_clone_remembers():
    seen = [[[cue * (t == 0), t / 4] for t in range(5)] for cue in (-1, 1)]
    dataset = [episode(x, [0, 0, 0, cue]) for cue, x in enumerate(seen)]
    config = jaxrl.bc.Config(
        total_steps=150, recurrent="lstm", sequence_length=4, burn_in=3, **SMALL
    )
    policy = jaxrl.bc.make_train(config, env=Memory(), dataset=dataset)(KEY).policy
    assert jaxrl.evaluate(policy, Memory(), KEY, greedy=True).returns.mean() == 1


@pytest.mark.slow
def test_ppo_and_sac_start_by_acting_as_a_clone_does(tmp_path):
    dataset = [episode(np.eye(4)[[0, 1, 2, 3]], [[9.0], [3.0], [5.0]])]
    clone = jaxrl.fit(
        jaxrl.bc.Config(total_steps=200, **SMALL), tmp_path, env=Dial(), dataset=dataset
    ).policy
    same = {
        "hidden_sizes": (16,),
        "activation": "relu",
        "learning_rate": 0.0,
        "freeze": ["normalizer"],
    }
    ppo = small(jaxrl.ppo, 1, **same)
    with pytest.raises(jaxrl.ConfigError, match="has squash_actions = True; give this run"):
        jaxrl.ppo.make_train(ppo, env=Dial(), init_from=tmp_path)
    for config, source in (
        (dataclasses.replace(ppo, squash_actions=True), tmp_path),
        (tiny("sac", 2, **same), clone),
    ):
        policy = extend.make_train(config, env=Dial(), init_from=source)(KEY).policy
        actions = jax.vmap(lambda x, p=policy: p.act(x, p.initial_carry(), KEY, greedy=True)[0])(
            np.eye(4)[:3]
        )
        assert_close(actions[:, 0], np.float32([9, 3, 5]), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"prioritized": True, "num_devices": 2}])
def test_a_set_share_of_each_batch_is_demonstrations(changes):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(jaxrl.dqn.Config):
        algorithm = f"counting{len(changes)}"

    def build(config, context):
        def learn(state, batch, key):
            state, metrics = dqn.learn(state, batch, key)
            return state, metrics | {"shown": batch.reward == 7}

        return (dqn := jaxrl.dqn.build(config, context))._replace(learn=learn)

    dataset = [episode(np.eye(4)[[3] * 201], [0] * 200, [7] * 200)]
    fields = {"total_steps": 2048, "warm_up_steps": 128, "n_step": 1, "gamma": 0.0, "num_logs": 1}
    config = Config(demonstrations=0.25, **fields | SMALL | changes)
    policy, _, metrics = extend.register_algorithm(Config, build)(
        config, env=Choice(), dataset=dataset
    )(KEY)
    assert metrics["shown"] == pytest.approx(0.25, abs=0.002)
    assert policy.value(np.eye(4)[3], policy.initial_carry()) == pytest.approx(7, abs=0.5)
