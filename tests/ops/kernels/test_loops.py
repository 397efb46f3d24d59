import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.envs.making import make_env
from jaxrl.ops.kernels import loops
from jaxrl.ops.kernels.forms import forced
from jaxrl.ops.kernels.gathers import take_rows
from tests.helpers import KEY, assert_close, assert_same
from tests.ops.kernels.forms import assert_forms_agree


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(0, 100))
def test_sums_ahead_agree_with_a_python_loop(length, seed):
    rng = np.random.default_rng(seed)
    terms, decays = np.float32(rng.random((2, length, 3)) * (rng.random((2, length, 3)) > 0.1))
    end = rng.integers(length + 1)
    terms[end:] = 0
    expected = np.zeros((length + 1, 3))
    for t in reversed(range(length)):
        expected[t] = terms[t] + decays[t] * expected[t + 1]
    assert_close(assert_forms_agree(loops.sum_ahead, terms, decays), expected[:-1])
    for form in ("auto", "accelerator"):
        with forced(form):
            assert_close(jax.jit(loops.sum_ahead_until)(end, terms, decays), expected[:-1])


@pytest.mark.parametrize("length", [3, 7, 12])
def test_a_scan_in_blocks_equals_a_plain_one(length):
    def step(total, x):
        total = jnp.tanh(total + x)
        return total, {"narrow": total[:, :2], "wide": total, "flags": total[:, 0] > 0}

    rows = np.float32(np.random.default_rng(0).normal(size=(length, 3, 40)))
    assert_forms_agree(lambda *x: loops.scan(step, *x, together=4), rows[0], rows)


def test_rows_taken_together_keep_every_bit():
    rng = np.random.default_rng(0)
    table = {
        "floats": np.float32([np.nan, -0.0, 1e-42, np.inf, -1.5]),
        "counts": np.int32([[-(2**31), 2**31 - 1]] * 5) // np.arange(1, 6, dtype=np.int32)[:, None],
        "flags": rng.random((5, 2, 2)) < 0.5,
        "pixels": rng.integers(256, size=(5, 3), dtype=np.uint8),
        "wide": rng.random((5, 40), np.float32),
        "halves": np.float16(rng.random(5)),
    }
    chosen = np.array([[4, 0, 2], [1, 1, 3]])
    for form, gathers in (("plain", 6), ("accelerator", 3)):
        with forced(form):
            lowered = jax.jit(take_rows).lower(table, chosen)
        assert lowered.as_text().count("call @_take") == gathers
        for name, x in lowered.compile()(table, chosen).items():
            assert (x.shape, x.tobytes()) == (
                table[name][chosen].shape,
                table[name][chosen].tobytes(),
            )


@pytest.mark.slow
def test_asterix_plays_the_same_with_its_loop_written_out():
    env, count = make_env("Asterix-MinAtar", {}), 64
    keys = jax.random.split(KEY, count)
    state, now = env.reset(keys)
    taken = np.random.default_rng(0).random((count, 8)) < 0.85  # so that it has to search
    state = state.replace(
        entities=state.entities.at[:, :, 4].set(taken), spawn_timer=0 * state.spawn_timer
    )
    results = []
    for form in ("plain", "accelerator"):
        with forced(form):
            results.append(jax.jit(env.step)(state, now.last, jnp.zeros(count, int), keys))
    assert_same(*results)
