"""What Brax's and Playground's adapters share, on a body whose every number is known."""

import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs
from brax.envs.wrappers import training

import jaxrl
from jaxrl.envs.making import make_env
from jaxrl.suites.brax import Brax
from tests.helpers import KEY, assert_close, assert_same, collect, runner_of, small


class Faller(envs.Env):
    """Its nth step pays n, and it falls on step `falls_at`. Its critic may see its mass."""

    action_size, observation_size, backend = 1, None, "none"

    def __init__(self, falls_at=100):
        self.falls_at, self.sys = falls_at, {"mass": jnp.ones(1), "size": jnp.ones(1)}

    def reset(self, key):
        body = {"time": jnp.zeros(()), "start": jax.random.uniform(key)}
        return envs.State(body, self.look(body), 0.0, 0.0, {"reward/alive": 0.0})

    def step(self, state, action):
        body = state.pipeline_state | {"time": state.pipeline_state["time"] + 1}
        state.metrics["reward/alive"] = 2.0  # Brax's own steps alter their input too.
        done = jnp.float32(body["time"] == self.falls_at)
        return state.replace(
            pipeline_state=body, obs=self.look(body), reward=body["time"], done=done
        )

    def look(self, body):
        seen = jnp.stack([body["time"], body["start"]])
        return {"state": seen, "privileged_state": self.sys["mass"]}


def heavier(model, keys):
    masses = 1 + jax.vmap(lambda key: jax.random.uniform(key, (1,)))(keys)
    return model | {"mass": masses}, {"mass": 0, "size": None}


def rollout(env, **changes):
    config = small(jaxrl.ppo, **{"rollout_length": 8} | changes)
    return collect(runner_of(config, env))[1]


@pytest.mark.parametrize(
    ("env", "rewards", "terminated"),
    [
        (Brax(Faller(), episode_length=3), [1, 2, 3], False),
        (Brax(Faller(3), episode_length=3), [1, 2, 3], True),
        (Brax(Faller(), episode_length=5, action_repeat=2), [3, 7, 5], False),
        (Brax(Faller(3), action_repeat=2, reward_scale=10), [30, 30], True),
        (training.wrap(Faller(), episode_length=4, action_repeat=2), [3, 7], False),
    ],
    ids=["limit", "fall at the limit", "repeat", "fall within a repeat", "their wrappers"],
)
def test_only_a_fall_terminates_and_a_repeat_stops_at_an_end(env, rewards, terminated):
    seen, steps = rollout(env), len(rewards)
    assert seen.reward[:steps, 0].tolist() == rewards
    assert seen.terminated[:steps, 0].tolist() == [False] * (steps - 1) + [terminated]
    assert seen.valid[: steps + 2, 0].tolist() == [True] * steps + [False, True]
    final, opening = seen.observation["state"][steps : steps + 2, 0, 0]
    assert final >= 3
    assert opening == 0


@pytest.mark.usefixtures("both_forms")
@pytest.mark.parametrize(("drawn", "distinct"), [(0, 4), (1, 2), (2, 3)])
def test_each_episode_has_a_start_and_a_model_of_its_own(drawn, distinct):
    env = Brax(Faller(2), randomizer=heavier)
    seen = rollout(env, rollout_length=12, resets_per_rollout=drawn).observation
    for x in (seen["state"][..., 1], seen["privileged_state"][..., 0]):
        episodes = np.reshape(x, (4, 3, 4))  # episode, row, environment
        assert_same(episodes, np.repeat(episodes[:, :1], 3, 1))
        assert len(np.unique(episodes)) == 4 * distinct
    assert env.env.sys["mass"] == 1


@pytest.mark.parametrize("name", ["ppo", pytest.param("reinforce", marks=pytest.mark.slow)])
def test_the_logs_have_each_terms_sum_and_the_return_before_scaling(name):
    env, algorithm = Brax(Faller(3), reward_scale=10), getattr(jaxrl, name)
    metrics = algorithm.make_train(small(algorithm, num_devices=2, num_logs=2), env=env)(
        KEY
    ).metrics
    assert_close(metrics["info/reward/alive"], np.full_like(metrics["loss"], 2 * 3))
    assert_close(metrics["episode_return"], np.full_like(metrics["loss"], 1 + 2 + 3))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ppo", {"squash_actions": True, "critic_sizes": (5,), "normalize_observations": True}),
        pytest.param("ppo", {"shared_network": True}, marks=pytest.mark.slow),
        pytest.param("sac", {"buffer_size": 128, "warm_up_steps": 0}, marks=pytest.mark.slow),
    ],
)
def test_neither_the_actor_nor_its_export_sees_what_is_privileged(name, changes, tmp_path):
    env, config = Brax(Faller(3), randomizer=heavier), small(getattr(jaxrl, name), 2, **changes)
    jaxrl.fit(config, tmp_path, env=env)
    policy, public = jaxrl.load_policy(tmp_path), {"state": jnp.array([1.0, 0.5])}
    light, heavy = (public | {"privileged_state": jnp.full(1, x)} for x in (1.0, 2.0))
    action = policy.act(light, (), KEY)[0]
    assert_same([action, action], [policy.act(x, (), KEY)[0] for x in (heavy, public)])
    if name == "ppo":
        is_seen = policy.value(light, ()) != policy.value(heavy, ())
        assert is_seen == (not config.shared_network)
    if "critic_sizes" in changes:
        assert (5, 3) in map(np.shape, jax.tree.leaves(policy.params.weights))

    jaxrl.export(policy, tmp_path / "policy.zip")
    archive = zipfile.ZipFile(tmp_path / "policy.zip")
    assert b"privileged" not in archive.read("policy.json")
    act = jax.export.deserialize(archive.read("act")).call
    assert_close(act(public, (), jax.random.key_data(KEY))[0], action)


def test_a_deviation_can_follow_the_observation():
    config = small(jaxrl.ppo, 1, squash_actions=True, state_dependent_std=True)
    policy = jaxrl.ppo.make_train(config, env=Brax(Faller(3)))(KEY).policy
    head = policy.params.weights["std_head"]
    observations = {"state": jnp.eye(2)[None], "privileged_state": jnp.ones((1, 2, 1))}

    def deviations(weight, bias):
        head.update(weight=jnp.full_like(head["weight"], weight), bias=jnp.full(1, bias))
        return np.exp(policy.look(observations).distribution.log_std).ravel()

    assert_close(deviations(0, 0.0), np.full(2, np.log(2) + 0.001))
    assert_close(deviations(0, -200.0), np.full(2, 0.001))
    assert np.ptp(deviations(1, 0.0)) > 0.01


def test_an_accelerator_is_told_to_draw_resets_ahead(monkeypatch, recwarn):
    monkeypatch.setattr("jaxrl.training.setup.will_use_accelerator", lambda: True)
    jaxrl.ppo.make_train(small(jaxrl.ppo, resets_per_rollout=1), env=Faller())
    assert not [x for x in recwarn if "resets_per_rollout" in str(x.message)]
    with pytest.warns(UserWarning, match="set resets_per_rollout = 1"):
        jaxrl.ppo.make_train(small(jaxrl.ppo), env=Faller())


def test_a_wrapper_around_one_that_resets_is_refused():
    with pytest.raises(jaxrl.ConfigError, match=r"EvalWrapper is around a AutoReset.*bare one"):
        make_env(training.EvalWrapper(training.wrap(Faller())), {})


def test_an_actor_must_have_something_to_see():
    env = Brax(Faller())
    env.privileged = ("state", "privileged_state")
    with pytest.raises(jaxrl.ConfigError, match="leave the actor something to see"):
        make_env(env, {})


class Reader(Faller):
    """Pays the step count that it finds, and starts that entry itself if it `declares` it."""

    def __init__(self, declares=False):
        super().__init__()
        self.declares = declares

    def reset(self, key):
        state = super().reset(key)
        return state.replace(reward=jnp.zeros(()), info={"steps": 0.0} if self.declares else {})

    def step(self, state, action):
        info = state.info
        return state.replace(reward=info["steps"] + info["truncation"] + info["episode_done"])


def episode(env, steps, **options):
    """The first timesteps of one environment."""
    one = make_env(env, options)._one
    step = lambda state, _: one.step(state, jnp.zeros(1), KEY)  # noqa: E731
    return jax.jit(lambda: jax.lax.scan(step, one.reset(KEY)[0], length=steps)[1])()


@pytest.mark.parametrize(
    ("env", "rewards"),
    [
        (training.EpisodeWrapper(Reader(), 3, 1), [0, 1, 2]),
        (training.EpisodeWrapper(Reader(declares=True), 6, 2), [0, 4, 8]),
        (Reader(), [0, 1, 2]),
    ],
    ids=["wrapped", "repeated", "bare"],
)
def test_a_task_reads_the_step_count_that_its_wrapper_would_keep(env, rewards):
    assert episode(env, 3).reward.tolist() == rewards


def test_a_task_that_reads_what_is_not_kept_is_refused():
    class Nostalgic(Faller):
        def step(self, state, action):
            return state.replace(obs=state.info["first_obs"])

    with pytest.raises(jaxrl.ConfigError, match=r"info\['first_obs'\].*keep that entry"):
        make_env(training.wrap(Nostalgic()), {})


@pytest.mark.parametrize("is_read", [False, True])
def test_a_tasks_own_time_out_bootstraps_when_asked(is_read):
    class Timed(Faller):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(info={"time_out": state.done})

    seen = episode(Timed(2), 2, bootstrap_on_timeout=is_read)
    assert seen.truncated.tolist() == [False, is_read]
    assert seen.terminated.tolist() == [False, not is_read]
    with pytest.raises(jaxrl.ConfigError, match=r"sets no info\['time_out'\]"):
        make_env(Faller(), {"bootstrap_on_timeout": True})


@pytest.mark.parametrize(("is_outer", "scores"), [(False, [3, 7]), (True, [30, 70])])
def test_a_wrappers_reward_is_learned_from_and_the_tasks_is_reported(is_outer, scores):
    class Generous(envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=10 * state.reward)

    seen = episode(Generous(Faller()), 2, action_repeat=2, score_wrappers=is_outer)
    assert (seen.reward.tolist(), seen.score.tolist()) == ([30, 70], scores)
