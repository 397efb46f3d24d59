import json
import shutil

import optax
import pytest

import jaxrl
from jaxrl.cli.flags import default_folder
from jaxrl.core.retuned import earlier_values
from tests.golden import runs

# These and the runs of `tests/accelerator` use every kernel's accelerator form.
FORMS = [(name, "auto") for name in runs.RUNS]
FORMS += [(x, "accelerator") for x in ("ppo-continuous", "impala-impala_cnn")]
QUICK = {"a2c-compiled", "ppo-compiled", "ppo-host", "impala-compiled", "reinforce-compiled"}
FORMS = [pytest.param(*x, marks=[pytest.mark.slow] * (x[0] not in QUICK)) for x in FORMS]


@pytest.mark.parametrize(("name", "forms"), FORMS)
def test_a_run_ends_where_it_did_in_the_first_release(name, forms, force):
    force(forms)
    runs.assert_ends_as_stored(name)


def test_each_command_finds_the_folder_that_it_had():
    for preset, name in json.loads((runs.FOLDER / "folders.json").read_text()).items():
        config = jaxrl.load_config(preset)
        if default_folder(preset, config, "").name != name:  # It has been tuned since.
            config = jaxrl.load_config(config, **earlier_values(config, preset))
        assert default_folder(preset, config, "").name == name
    changes = {"microbatch_size": 8, "policy_lag": 1, "attention_heads": 2, "test_env": "same"}
    changes |= {"compute_dtype": "bfloat16", "stop_at_return": 400}
    config = jaxrl.load_config("ppo/cartpole", **changes)
    assert default_folder("ppo/cartpole", config, "").name == "ppo-cartpole-caa29e2f"


@pytest.mark.slow
def test_a_stored_run_with_its_own_loss_and_optimiser_on_two_devices_goes_on(tmp_path):
    """`format_1_own` was stopped half way. The figures are those of the run left unbroken."""
    folder = shutil.copytree(runs.FOLDER.parents[1] / "runs/stored/format_1_own", tmp_path / "run")
    result = jaxrl.fit(folder / "config.toml", folder, optimizer=optax.adamw(0.01))
    losses = [0.238995, 0.194846, 0.117897, 0.102857]
    assert result.metrics["loss"].tolist() == pytest.approx(losses, 1e-3)
    assert result.metrics["test/episodes"].tolist() == [3, 5, 5, 7]
    assert not list(folder.glob("replaced"))
