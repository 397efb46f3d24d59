"""For spaces drawn at random: training, saving, loading, acting and exporting agree."""

import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.core.spaces import named
from jaxrl.envs.making import make_env
from jaxrl.runs.store.spaces import spec_from_json, spec_to_json
from tests.envs.toys import steps, toy
from tests.helpers import KEY, assert_close, assert_same, small

pytestmark = pytest.mark.slow

WHOLE = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SHAPES = st.sampled_from([(), (1,), (3,), (2, 2), (2, 1, 3)])


@st.composite
def boxes(draw):
    dtype, shape = (
        draw(st.sampled_from([np.float16, np.float32, float, bool, *WHOLE])),
        draw(SHAPES),
    )
    if dtype is bool:
        return spaces.Box(0, 1, shape, bool)
    if dtype in WHOLE:
        limits = np.iinfo(dtype)
        ends = st.integers(max(limits.min, -(2**23)), min(limits.max, 2**23))
    else:
        ends = st.floats(-6e4, 6e4).map(lambda x: float(dtype(round(x, 2))))
    low, high = sorted(draw(st.lists(ends, min_size=2, max_size=2, unique=True)))
    if dtype not in WHOLE:
        low, high = draw(st.sampled_from([(low, high), (low, np.inf), (-np.inf, high)]))
    return spaces.Box(low, high, shape, dtype)


@st.composite
def choices(draw):
    dtype, shape = draw(st.sampled_from(WHOLE)), draw(SHAPES)
    rng, least = np.random.default_rng(draw(st.integers(0, 9))), max(np.iinfo(dtype).min, -50)
    sizes, starts = rng.integers(1, 5, shape), rng.integers(least, 50, shape)
    if not shape:
        return spaces.Discrete(int(sizes), start=int(starts), dtype=dtype)
    return draw(
        st.sampled_from(
            [spaces.MultiBinary(shape), spaces.MultiDiscrete(sizes, dtype, start=starts)]
        )
    )


def nested(parts):
    keys = st.sampled_from(["a", "b.c", 2, 10])
    dicts = st.dictionaries(keys, parts, min_size=1, max_size=3).map(spaces.Dict)
    return dicts | st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)


SPACES = st.recursive(boxes() | choices(), nested, max_leaves=4)
SEVERAL = st.lists(SPACES, min_size=2, max_size=3).map(spaces.Tuple)


def assert_within(space, action):
    """An action of 32 bits is in a space of 64, as Gymnasium sees it."""
    if isinstance(space, spaces.Dict):
        assert {str(key) for key in action} == {str(key) for key in space}
        return [assert_within(part, named(action)[str(key)]) for key, part in space.items()]
    if isinstance(space, spaces.Tuple):
        return [assert_within(*pair) for pair in zip(space, action, strict=True)]
    assert action.dtype.name == space.dtype.name.replace("64", "32")
    assert space.contains(np.asarray(action)), (space, action)


@given(SPACES, SPACES)
def test_any_sample_becomes_an_action_of_the_space(observations, actions):
    env = toy(observation_space=observations, action_space=actions)
    spec = make_env(env, {}).spec
    assert spec_from_json(spec_to_json(spec)) == spec
    nested = getattr(spec.action, "parts", None) is not None
    choices = spec.action.choices if nested else spec.action
    largest = np.array(getattr(choices, "sizes", choices.size)) - 1
    for extreme in (-3e38, 3e38):
        sample = largest * (extreme > 0)
        if nested:
            sample = np.append(sample, np.full(spec.action.numbers.size, extreme))
        elif isinstance(actions, spaces.Box):
            sample = np.full(spec.action.size, extreme)
        action = jax.jit(spec.env_action)(sample)
        assert_within(actions, action)
        steps(env, 1, [0], action=jax.tree.map(lambda x: np.asarray(x)[None], action))


@settings(max_examples=3, phases=[Phase.generate])
@given(SEVERAL, SEVERAL, st.booleans())
def test_train_save_load_act_and_export_agree(observations, actions, normalizes):
    env = toy(observation_space=observations, action_space=actions, pay=lambda self, _: self.time)
    config = small(jaxrl.a2c, 2, normalize_observations=normalizes)
    with tempfile.TemporaryDirectory() as folder:
        trained = jaxrl.fit(config, folder, env=env, progress=False).policy
        loaded = jaxrl.load_policy(folder)
        jaxrl.export(loaded, Path(folder, "policy.zip"))
        exported = jax.export.deserialize(zipfile.ZipFile(Path(folder, "policy.zip")).read("act"))
    assert_same(loaded, trained)
    assert jaxrl.evaluate(loaded, env, KEY, num_episodes=2).returns.tolist() == [28, 28]

    seen = jax.tree.map(lambda x: x[0], steps(env, 0, [3])[0].observation)
    observations.seed(0)
    for observation in (observations.sample(), seen):
        action, _ = loaded.act(observation, loaded.initial_carry(), KEY)
        assert_within(actions, action)
    again, _ = exported.call(named(seen), (), jax.random.key_data(KEY))
    assert_within(actions, again)
    assert_close(*jax.tree.map(np.float64, (again, named(action))), 1e-3)
