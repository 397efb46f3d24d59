import numpy as np
import pytest

from tests.golden import runs


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_ends_where_it_did_in_the_first_release(name):
    found = runs.train(name)
    with np.load(runs.FOLDER / f"{name}.npz") as stored:
        assert found.keys() == stored.keys()
        for path, x in found.items():
            np.testing.assert_allclose(x, stored[path], 2e-4, 2e-4, err_msg=path)
