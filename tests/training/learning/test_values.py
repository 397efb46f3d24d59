import jax
import numpy as np
import pytest

import jaxrl
from tests.helpers import KEY, collect, runner_of, small


@pytest.mark.parametrize(
    ("changes", "is_taken_again"),
    [
        ({}, True),
        ({"shared_network": True}, False),
        ({"recurrent": "gru"}, False),
        ({"policy_lag": 1}, False),
        ({"microbatch_size": 4}, False),
    ],
    ids=str,
)
def test_only_a_plain_critic_takes_a_rollouts_values_again(changes, is_taken_again):
    runner = runner_of(small(jaxrl.ppo, **{"shared_network": False} | changes))
    learner, rollout = collect(runner)
    recorded = rollout.extras.value
    blank = rollout._replace(extras=rollout.extras._replace(value=0 * recorded))
    found = jax.jit(runner.algorithm.actor.revalued)(learner.params, blank).extras.value
    assert abs(recorded).max() > 1e-3
    np.testing.assert_allclose(found, recorded * is_taken_again, 0, 1e-6)


def test_ppo_leaves_its_critic_out_of_actings_steps():
    train = jaxrl.ppo.make_train(small(jaxrl.ppo, shared_network=False))
    steps = [
        x
        for x in jax.jit(train).lower(KEY).compile().as_text().splitlines()
        if "rollout_steps" in x
    ]
    assert any("torsos_actor" in x for x in steps) and not any("torsos_critic" in x for x in steps)
