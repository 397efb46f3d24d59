"""Fitting a user's Optuna sampler to a search's ranges."""

import copy
from typing import Any

import optuna

from jaxrl.core.config.run import RunConfig
from jaxrl.core.errors import ConfigError
from jaxrl.experiments.searches.ranges import Range


def fitted(sampler: Any, config: RunConfig, ranges: dict[str, Range]) -> Any:
    """A sampler that holds values of settings, with those as Optuna stores them."""
    if isinstance(sampler, optuna.samplers.PartialFixedSampler):
        _check_names(sampler._fixed_params, ranges, needs_all=False)
        sampler, fixed = copy.copy(sampler), sampler._fixed_params.items()
        sampler._fixed_params = {name: ranges[name].stored(config, name, x) for name, x in fixed}
    elif isinstance(sampler, optuna.samplers.GridSampler):
        _check_names(space := sampler._search_space, ranges, needs_all=True)

        def stored(name: str, value: Any) -> Any:
            return ranges[name].stored(config, name, value)

        sampler = copy.copy(sampler)
        sampler._search_space = {name: [stored(name, x) for x in space[name]] for name in space}
        sampler._all_grids = [tuple(map(stored, space, point)) for point in sampler._all_grids]
    return sampler


def _check_names(named: Any, ranges: dict[str, Range], *, needs_all: bool) -> None:
    if named.keys() - ranges.keys() or (needs_all and ranges.keys() - named.keys()):
        raise ConfigError(
            f"sampler has values for {', '.join(named)}, but search has {', '.join(ranges)}; "
            "give both the same settings"
        )
