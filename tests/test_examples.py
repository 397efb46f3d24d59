import json
import re
from pathlib import Path

import pytest
from jupyter_client.manager import run_kernel

from tests.helpers import clean_environment, python

EXAMPLES = Path(__file__).parents[1] / "examples"
# A random policy scores about 22 on CartPole, and the knapsack's best is 12.
LEAST = {"own_environment": 12, "own_network": 60, "new_algorithm": 100, "sweep": 300}


def score(printed):
    return float(re.search(r"^return (\S+)", printed, re.M)[1])


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs_and_learns(path, tmp_path):
    done = python(path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert score(done.stdout) >= LEAST[path.stem]
    assert len(path.read_text().splitlines()) < 100


def test_the_notebook_runs_in_a_kernel_and_shows_a_bar_and_a_figure(tmp_path):
    cells, shown = json.loads((EXAMPLES / "quickstart.ipynb").read_text())["cells"], []
    with run_kernel(cwd=tmp_path, env=clean_environment()) as kernel:
        for cell in cells:
            if cell["cell_type"] == "code":
                code = "".join(cell["source"])
                reply = kernel.execute_interactive(code, timeout=300, output_hook=shown.append)
                assert reply["content"]["status"] == "ok", reply["content"]
    kinds = {kind for message in shown for kind in message["content"].get("data", ())}
    assert {"text/html", "image/png"} <= kinds
    assert score("".join(message["content"].get("text", "") for message in shown)) >= 100
