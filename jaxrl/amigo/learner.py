"""AMIGo as an algorithm: an IMPALA student, with goals in its observations and its rewards."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from jaxrl import extend, feeds, impala, networks, ops
from jaxrl.amigo.actor import GoalActor, Outcome
from jaxrl.amigo.config import Config
from jaxrl.amigo.goals import Rules
from jaxrl.amigo.teaching import TeacherState, Teaching, push
from jaxrl.extend import Params, Total


class State(NamedTuple):
    params: Params  # with the weights of "student" and "teacher"
    optimizer_state: optax.OptState
    teacher: TeacherState | None


def build(config: Config, context: extend.Context) -> extend.Algorithm:
    """AMIGo's student learns from each rollout, and its teacher from the goals that ended in it."""
    rules = Rules.of(config, context.spec)
    spec = rules.student_spec(context.spec, has_goal=config.teacher)
    student = impala.build(config, context._replace(spec=spec))
    actor, teaching = GoalActor(config, context, rules, student.actor), Teaching(config, rules)

    def init(key: PRNGKeyArray) -> State:
        pupil, teacher = student.init(key), None
        weights = {"student": pupil.params.weights}
        if config.teacher:
            network, key = networks.MazeTeacher(rules.margin), jax.random.fold_in(key, 1)
            weights["teacher"] = extend.init_weights(network, rules.teacher_spec, key)
            teacher = teaching.init(weights["teacher"])
        return State(Params(weights), pupil.optimizer_state, teacher)

    def learn(state: State, trajectory: feeds.Trajectory, key: PRNGKeyArray) -> tuple:
        rollout, outcomes = actor.for_student(state.params, trajectory)
        pupil = extend.State(Params(state.params.weights["student"]), state.optimizer_state)
        pupil, metrics = student.learn(pupil, rollout, key)
        weights, teacher = state.params.weights | {"student": pupil.params.weights}, state.teacher
        if teacher is not None and outcomes is not None:
            queue, lost = push(teacher.queue, outcomes.lesson, outcomes.finished, context.axis_name)
            metrics |= _counts(outcomes, context.axis_name)
            metrics |= {"goals_dropped": Total(lost), "target_steps": teacher.target_steps}
            weights["teacher"], teacher, sums = teaching.learn(
                weights["teacher"], teacher._replace(queue=queue)
            )
            metrics["teacher_updates"] = Total(sums.pop("updates"))
            metrics |= {f"teacher_{name}": Total(x, "teacher_updates") for name, x in sums.items()}
        return State(Params(weights), pupil.optimizer_state, teacher), metrics

    sized_by = "goal_queue_size, frame_stack, hidden_sizes or recurrent_size"
    return extend.Algorithm(student.feed, actor, init, learn, sized_by, ("teacher.target_steps",))


def _counts(outcomes: Outcome, axis_name: str | None) -> dict[str, Any]:
    earned = ops.masked(outcomes.earned, outcomes.ends_episode)
    steps = ops.masked(outcomes.lesson.goal.steps, outcomes.reached)
    rows = jnp.stack([earned, outcomes.finished, outcomes.reached, steps], dtype=jnp.float32)
    earned, finished, reached, steps = ops.sum_devices(rows.sum((1, 2)), axis_name)
    return {
        "intrinsic_return": Total(earned, per="episodes"),
        "goals": Total(finished),
        "goals_reached": Total(reached),
        "share_reached": Total(reached, per="goals"),
        "steps_to_goal": Total(steps, per="goals_reached"),
    }
