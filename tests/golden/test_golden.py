import pytest

from tests.golden import runs

# The two runners and the two cores share every kernel, so these forms need only one of each.
FORMS = [(name, "auto") for name in runs.RUNS]
FORMS += [(name, "accelerator") for name in runs.RUNS if "host" not in name and "rec" not in name]


@pytest.mark.parametrize(("name", "forms"), FORMS)
def test_a_run_ends_where_it_did_in_the_first_release(name, forms, force):
    force(forms)
    runs.assert_ends_as_stored(name)
