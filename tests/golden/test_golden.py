import pytest

from tests.golden import runs


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_ends_where_it_did_in_the_first_release(name, both_forms):
    runs.assert_ends_as_stored(name)
