"""Whole runs of AMIGo. One small run with every option on is the reference for the others."""

import dataclasses
import os
import signal

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.envs.grid.farama import WholeMaze
from jaxrl.envs.making import make_env
from tests.helpers import KEY, OnHost, assert_close, assert_same, member, untimed
from tests.runs.folders import after_rows

CONFIG = jaxrl.amigo.Config(
    env="grid:Empty-Random-5x5",
    env_options={"max_steps_in_episode": 12},
    total_steps=4 * 4 * 40,
    num_envs=4,
    rollout_length=40,
    network="mlp",  # which compiles in half of the time
    hidden_sizes=(8,),
    recurrent="lstm",
    recurrent_size=4,
    frame_stack=2,
    inner_goals=True,
    novelty=True,
    restart_episode=True,
    teacher_batch_size=8,
    goal_queue_size=16,
    curriculum_batches=2,
    curriculum_threshold=-0.5,
    optimizer="rmsprop",
    optimizer_eps=0.01,
    teacher_learning_rate=2e-3,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("amigo")


@pytest.fixture(scope="module")
def reference(folder):
    return jaxrl.fit(CONFIG, folder)


@pytest.mark.slow
def test_every_finished_goal_is_trained_on_once_or_waits_or_is_counted_as_dropped(reference):
    totals = {name: x.sum() for name, x in reference.metrics.items()}
    waiting = reference.state.learner.teacher.queue.size
    assert totals["goals"] == 8 * totals["teacher_updates"] + waiting + totals["goals_dropped"]
    assert min(totals["goals_dropped"], totals["teacher_updates"], totals["goals_reached"]) > 0
    metrics = jax.device_get(reference.metrics)
    assert_close(metrics["share_reached"], metrics["goals_reached"] / metrics["goals"])
    assert metrics["target_steps"][-1] > metrics["target_steps"][0] == 7
    # An episode has one goal here, and so pays at most once.
    pay = metrics["goals_reached"] * (1 - 0.9 * metrics["steps_to_goal"] / 12)
    assert_close(metrics["intrinsic_return"], pay / metrics["episodes"])
    assert abs(totals["goals"] - totals["episodes"]) <= 4


@pytest.mark.slow
def test_the_host_runner_on_two_devices_gives_the_same_run(reference):
    config = dataclasses.replace(CONFIG, num_devices=2)
    hosted = jaxrl.amigo.make_train(config, env=OnHost(CONFIG.env, CONFIG.env_options))(KEY)
    assert_close(hosted.policy, reference.policy, 1e-4)
    assert_close(untimed(hosted.metrics), reference.metrics, 1e-4)


@pytest.mark.slow
def test_vmap_over_seeds_and_the_teachers_step_size(reference):
    keys, rates = jax.vmap(jax.random.key)(np.array([0, 0, 1])), np.float32([2e-3, 0, 2e-3])
    runs = jax.vmap(jaxrl.amigo.make_train(CONFIG))(keys, teacher_learning_rate=rates)
    assert_close(
        member((runs.policy, runs.metrics), 0), (reference.policy, reference.metrics), 1e-4
    )
    teachers = runs.state.learner.teacher.snapshots
    assert_same(member(runs.policy.params.weights["teacher"], 1), member(teachers, (1, 0)))
    assert len(set(runs.metrics["loss"][:, -1].tolist())) == 3


@pytest.mark.slow
def test_an_interrupted_run_resumes_exactly(reference, tmp_path, monkeypatch):
    after_rows(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        jaxrl.fit(CONFIG, tmp_path)
    resumed = jaxrl.fit(CONFIG, tmp_path)
    assert_same((resumed.state, resumed.metrics), (reference.state, reference.metrics))


@pytest.mark.slow
def test_the_policy_sets_its_own_goals_on_faramas_maze(reference, folder, tmp_path):
    policy, name = jaxrl.load_policy(folder), "minigrid:Empty-Random-5x5"
    recording = jaxrl.record(policy, name, KEY, num_episodes=10, max_steps=300)
    goals = recording.goals
    assert (goals[:, 1:-1, 1:-1].sum((1, 2)) == 1).all()
    # A goal lasts until its cell changes, or else its episode ends.
    tiles = recording.frames.reshape(len(goals), 5, 32, 5, 32, 3).transpose(0, 3, 1, 2, 4, 5)
    is_kept = [(tiles[t][goals[t]] == tiles[t + 1][goals[t]]).all() for t in range(len(goals) - 1)]
    moves = (goals[1:] != goals[:-1]).any((1, 2)) & ~recording.first[1:]
    assert moves.any()
    assert not (moves & is_kept).any()

    ((x, y),) = np.argwhere(goals[0])
    scale = (picture := next(recording.pictures())).shape[0] // 5
    assert np.argwhere((picture == 255).all(-1)).min(0).tolist() == [y * scale, x * scale]
    chances = policy.goal_probabilities(WholeMaze(name[9:], 12, None).reset(seed=0)[0])
    assert_close((chances[1:-1, 1:-1].sum(), chances.sum()), (1, 1))
    jaxrl.export(policy, tmp_path / "policy.zip")


def test_the_picture_of_goals_has_a_column_for_each_stage(reference, folder, tmp_path):
    figure = jaxrl.plot_goals(folder, num_mazes=1)
    assert [x.get_title() for x in figure.axes] == [f"{160 * n} steps" for n in range(5)]
    assert main(["plot", str(folder), "--goals", "-o", str(tmp_path / "goals.png")]) == 0
    assert (tmp_path / "goals.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("workers", [0, 2])
def test_faramas_mazes_restart_when_asked(workers):
    pool = make_env("minigrid:Empty-5x5", {}, workers).open([0, 1, 2])
    start, turn = pool.reset().observation["grid"], np.zeros(3, np.int32)
    pool.step(turn)
    pool.interrupt(np.array([False, True, False]))
    now, later = pool.step(turn), pool.step(turn)
    pool.close()
    assert now.first.tolist() == (now.observation["grid"] == start).all((1, 2, 3)).tolist()
    assert (now.first.tolist(), later.first.any()) == ([False, True, False], False)


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({"env": "CartPole-v1"}, None, "AMIGo needs observations .*grid:KeyCorridorS3R3"),
        ({"env": "Breakout-MinAtar"}, None, "AMIGo needs observations"),
        ({"teacher": False, "extrinsic_reward": False}, None, "AMIGo needs at least one"),
        ({"teacher": False, "restart_episode": True}, None, "restart_episode .* AMIGo needs its"),
        ({"target_steps": 101}, None, "AMIGo needs max_target_steps"),
        ({"teacher_batch_size": 2000}, None, "AMIGo needs goal_queue_size"),
        ({"normalize_returns": True}, None, "normalize_returns .* AMIGo needs"),
        ({}, lambda: WholeMaze("Empty-5x5", 9, None), "AMIGo needs a time limit"),
    ],
)
def test_bad_input_says_what_amigo_needs(changes, env, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.amigo.make_train(changes, env=env)
