"""Every suite on two real processes, with a loopback coordinator."""

import json

import pytest

import jaxrl
from tests.runs.test_hosts import two_hosts
from tests.suites.pod import RUNS, digest


@pytest.mark.slow
def test_each_suite_and_a_replay_buffer_train_on_two_hosts(tmp_path):
    def arguments(coordinator, index):
        return ["tests.suites.pod", coordinator, index, tmp_path / str(index)]

    with two_hosts(arguments) as processes:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], "".join(outputs)
    first, second = (json.loads(out[out.index('{"refusal') :].splitlines()[0]) for out in outputs)

    assert first.pop("refusal") == f"on host 1: {second['refusal']}"
    assert "import jaxrl.suites.playground before" in second.pop("refusal")
    assert first == second
    for env in RUNS:
        saved = jaxrl.load_policy(tmp_path / "0" / env.partition(":")[0])
        assert digest(saved) == first[env]["weights"]
        assert first[env]["episodes"] >= 4  # of which one host plays about half
