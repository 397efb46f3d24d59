import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.envs.gymnax import seaquest
from jaxrl.envs.making import make_env
from tests.helpers import KEY, assert_same


@pytest.mark.slow
@pytest.mark.parametrize("is_late", [False, True])
def test_it_plays_as_gymnax_does_even_when_the_sea_is_full(is_late):
    one = make_env("Seaquest-MinAtar", {})._one
    assert seaquest.has_own_pace(one.env, one.params)

    def play(game, key):
        def step(state, key):
            # Whoever stays at the surface shoots no enemy. Play goes on after a death.
            action = jax.random.randint(key, (), 0, 6) * (not is_late)
            outcome = game.step_env(key, state, action, one.params)
            return outcome[1], outcome

        _, state = one.env.reset_env(key, one.params)
        late = {"e_spawn_speed": jnp.int32(1), "move_speed": jnp.int32(2)} if is_late else {}
        return jax.lax.scan(step, state.replace(**late), jax.random.split(key, 400))[1]

    keys = jax.random.split(KEY, 8)
    ours, theirs = (jax.jit(jax.vmap(lambda k, x=x: play(x, k)))(keys) for x in (seaquest, one.env))
    assert_same(ours, theirs)
    enemies = np.max(theirs[1].e_fish_count + theirs[1].e_subs_count)
    assert 20 < enemies <= 30 if is_late else theirs[2].sum() > 0


@pytest.mark.parametrize("option", ["init_spawn_speed", "enemy_shot_interval", "diver_spawn_speed"])
def test_another_pace_gets_all_of_the_rows(option):
    one = make_env("Seaquest-MinAtar", {option: 1})._one
    assert not seaquest.has_own_pace(one.env, one.params)
