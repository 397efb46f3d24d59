"""`make_train`: check what the user gave, and return the run as one function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import PRNGKeyArray

from jaxrl.core.config.files import ConfigSource, Fields, read_fields
from jaxrl.core.config.loading import load_config
from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.core.fingerprints import fingerprint
from jaxrl.core.records import Result, UserObjects
from jaxrl.runs.inheriting import Start, inheritance
from jaxrl.training.caching import remembered
from jaxrl.training.making import Train, build_trains
from jaxrl.training.setup import prepare


@dataclasses.dataclass(frozen=True)
class MakeTrain:
    """`make_train(config)` returns `train(key, **float_settings) -> Result`, which is a whole run.

    `config` is a `Config`, a dict of its fields, a TOML path or a preset name. `env` and `test_env`
    take your own `extend.Env` or gymnax environment, or a function that builds a Gymnasium one;
    `network` and `critic` Flax modules; `optimizer` an Optax transformation; and `dataset` a Minari
    dataset or a list of episodes. `axis_name` makes one data-parallel learner out of the replicas
    of your own `jax.pmap`.

    `init_from` is a policy or a run folder to start from. `init_checkpoint` is that run's "latest",
    its "best" or a step, and `init_parts` names the parts to take, if not all.

    `train(key, until_step=n)` pauses there, and `train(key, state=result.state)` goes on to the
    end. From a state that is at the end, it trains for `total_steps` more.
    """

    _config_class: type[RunConfig] | None = None  # or any
    __name__ = "make_train"

    def __call__(
        self,
        config: RunConfig | ConfigSource,
        *,
        env: Any = None,
        test_env: Any = None,
        network: Any = None,
        optimizer: Any = None,
        critic: Any = None,
        dataset: Any = None,
        init_from: Any = None,
        init_checkpoint: str | int = "latest",
        init_parts: Sequence[str] = (),
        axis_name: str | None = None,
    ) -> Train:
        own = UserObjects(env, test_env, network, optimizer, critic, dataset)
        settings = _as_config(self._config_class, config)
        if "stop_at_return" in settings._typed:
            raise ConfigError("stop_at_return acts only under fit; use that, or leave it out")

        def build() -> Callable[[RunConfig], Train]:
            runner = prepare(settings, own, axis_name, starts_trained=bool(start))
            # The user's own map has no size yet, and the learner's shapes do not depend on it.
            alone = runner if axis_name is None or not start else prepare(settings, own)
            return build_trains(runner, own, axis_name, start and inheritance(start, alone))

        start = Start.of(init_from, init_checkpoint, init_parts)
        if own.names or start:
            return _following(own, lambda: build()(settings))
        return remembered(settings, axis_name, build)(settings)


def _following(own: UserObjects, build: Callable[[], Train]) -> Train:
    """A compiled program keeps the values that an environment had, so an edit needs a new one."""
    latest = build()
    if not own.compiled_envs:
        return latest
    seen = fingerprint(own.compiled_envs)

    @functools.wraps(latest)
    def train(key: PRNGKeyArray, **options: Any) -> Result:
        nonlocal latest, seen
        if fingerprint(own.compiled_envs) != seen:
            latest = build()
        result = latest(key, **options)
        seen = fingerprint(own.compiled_envs)  # Tracing may have filled the env's own caches.
        return result

    return train


def _as_config(config_class: type[RunConfig] | None, source: Any) -> RunConfig:
    if config_class is None:
        return load_config(source)
    if isinstance(source, config_class) and source.algorithm == config_class.algorithm:
        return source
    fields = (
        Fields(source.algorithm, {}, {}) if isinstance(source, RunConfig) else read_fields(source)
    )
    if fields.algorithm not in (None, config_class.algorithm):
        raise ConfigError(
            f"algorithm is {fields.algorithm!r} in this config, but this is "
            f"the make_train of {config_class.algorithm}; use that algorithm's make_train"
        )
    return fields.build(config_class, {})
