import shutil

import optax
import pytest

import jaxrl
from tests.algorithms.golden import runs
from tests.helpers import STORED

# These and the runs of `tests/accelerator` use every kernel's accelerator form.
FORMS = [(name, "auto") for name in runs.RUNS]
FORMS += [(x, "accelerator") for x in ("ppo-continuous", "impala-impala_cnn")]
QUICK = {"a2c-compiled", "ppo-compiled", "ppo-host", "impala-compiled", "reinforce-compiled"}
FORMS = [pytest.param(*x, marks=[pytest.mark.slow] * (x[0] not in QUICK)) for x in FORMS]


@pytest.mark.parametrize(("name", "forms"), FORMS)
def test_a_run_ends_where_it_was_recorded_to(name, forms, force):
    force(forms)
    runs.assert_ends_as_stored(name)


@pytest.mark.slow
def test_a_stored_run_with_its_own_loss_and_optimiser_on_two_devices_goes_on(tmp_path):
    """`format_1_own` was stopped half way. The figures are those of the run left unbroken."""
    folder = shutil.copytree(STORED / "format_1_own", tmp_path / "run")
    result = jaxrl.fit(folder / "config.toml", folder, optimizer=optax.adamw(0.01))
    losses = [0.238995, 0.194846, 0.117897, 0.102857]
    assert result.metrics["loss"].tolist() == pytest.approx(losses, 1e-3)
    assert result.metrics["test/episodes"].tolist() == [3, 5, 5, 7]
    assert not list(folder.glob("replaced"))
