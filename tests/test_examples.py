import csv
import json
import re
import runpy
import statistics
from pathlib import Path

import pytest
from jupyter_client.manager import run_kernel

from tests.agents.perfect import losing_lines
from tests.helpers import clean_environment, python
from tests.runs.folders import read_csv

EXAMPLES = Path(__file__).parents[1] / "examples"
# A random policy scores about 22 on CartPole, and the knapsack's best is 12. The robot's is 60.
LEAST = {"own_environment": 12, "own_network": 60, "new_algorithm": 100, "sweep": 300}
LEAST |= {"own_robot": 35, "reach_a_goal": -9}  # The fewest flips are 7.5, and failing costs 15.


def score(printed):
    return float(re.search(r"^return (\S+)", printed, re.M)[1])


def test_every_example_is_short_and_tested():
    lengths = {x.stem: len(x.read_text("utf-8").splitlines()) for x in EXAMPLES.glob("*.py")}
    assert lengths.keys() == {*LEAST, "ppo_rnd", "q_learning", "tic_tac_toe"}
    assert max(lengths.values()) < 100


def run(command, name, flags, cwd):
    """From the command line, with the example imported."""
    own = ("--import", EXAMPLES / f"{name}.py", "--run-dir", command)
    done = python("-m", "jaxrl", command, name, *own, *flags.split(), cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def swept(folder):
    with (folder / "sweep/results.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.optimized
def test_the_bonus_finds_a_treasure_that_ppo_does_not_and_is_no_part_of_the_return(tmp_path):
    run("sweep", "ppo_rnd", "--seeds 3 --vary bonus_coef=0,0.03 --env-options size=14", tmp_path)
    found = [float(x["bonus_coef"]) for x in swept(tmp_path) if float(x["score"]) > 0.5]
    assert found.count(0.03) > max(1, found.count(0))

    flags = "--env gymnasium:CartPole-v1 --env-options max_episode_steps=5 --total-steps 4096"
    flags += " --normalize-observations false"
    run("train", "ppo_rnd", f"{flags} --bonus-coef 100 --num-devices 2", tmp_path)
    logged = read_csv(tmp_path / "train")
    assert set(logged["episode_return"]) == {5}
    assert 0 < logged["bonus"][-1] < logged["bonus"][0] / 2


@pytest.mark.slow
@pytest.mark.optimized
def test_q_learning_solves_cartpole(tmp_path):
    assert score(run("train", "q_learning", "--recurrent gru --total-steps 1e5", tmp_path)) > 60
    run("sweep", "q_learning", "--seeds 8", tmp_path)
    assert statistics.median(float(x["score"]) for x in swept(tmp_path)) >= 475


@pytest.mark.slow
@pytest.mark.optimized
def test_self_play_never_loses_to_a_perfect_player(capsys):
    example = runpy.run_path(str(EXAMPLES / "tic_tac_toe.py"), run_name="__main__")
    assert losing_lines(example["policy"], example) == [0, 0]
    assert losing_lines(example["early"], example)[1] > 0
    assert int(re.search(r"^wins (\d+) of 200", capsys.readouterr().out)[1]) > 100


@pytest.mark.slow
@pytest.mark.parametrize("name", LEAST)
def test_a_script_runs_and_learns(name, tmp_path):
    done = python(EXAMPLES / f"{name}.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert score(done.stdout) >= LEAST[name]


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel_and_shows_a_bar_and_a_figure(tmp_path):
    cells, shown = json.loads((EXAMPLES / "quickstart.ipynb").read_text())["cells"], []
    with run_kernel(cwd=tmp_path, env=clean_environment()) as kernel:
        for cell in cells:
            if cell["cell_type"] == "code":
                code = "".join(cell["source"])
                reply = kernel.execute_interactive(code, timeout=300, output_hook=shown.append)
                assert reply["content"]["status"] == "ok", reply["content"]
    kinds = {kind for message in shown for kind in message["content"].get("data", ())}
    printed = "".join(message["content"].get("text", "") for message in shown)
    assert "image/png" in kinds and "█" in printed
    assert score(printed) >= 100
