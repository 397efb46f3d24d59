"""Reading and writing Minari's local datasets. Nothing is downloaded, and no environment built."""

import importlib
import importlib.util
import warnings
from typing import Any

import jax
import numpy as np

from jaxrl.core.errors import ConfigError, missing_extra, one_line, unknown
from jaxrl.core.spaces import Spec
from jaxrl.core.text import plain
from jaxrl.envs.gymnasium.spaces import gymnasium_space

PREFIX = "minari:"


def load(name: str) -> Any:
    minari, path = _found(name)
    if not (path / "data").exists():
        root = minari.storage.get_dataset_path()
        local = [x.parent.relative_to(root).as_posix() for x in root.rglob("data")]
        near = f" ({unknown('dataset', name, local)})" if local else ""
        raise ConfigError(
            f"dataset {name!r} is not in {root}{near}; record it with `jaxrl collect`, or fetch it "
            f"with `minari download {plain(name)}`"
        )
    try:
        about = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(path / "data")
        if about.keys() >= {"observation_space", "action_space"}:
            return minari.load_dataset(name, download=False)
    except Exception as error:
        raise ConfigError(f"dataset {name!r} cannot be read ({one_line(error)})") from error
    raise ConfigError(
        f"dataset {name!r} does not list its spaces, so Minari would run the code of the env that "
        "it names; if you trust it, pass dataset=minari.load_dataset(...)"
    )


def check_new(name: str) -> None:
    if (path := _found(name)[1]).exists():
        raise ConfigError(f"dataset {name!r} is in {path} already; choose another name or version")


def save(name: str, episodes: list[dict[str, Any]], spec: Spec) -> None:
    minari, _ = _found(name)
    spaces = {"observation_space": spec.observation, "action_space": spec.action_parts}
    buffers = [
        minari.data_collector.EpisodeBuffer(number, infos={}, **jax.tree.map(np.asarray, x))
        for number, x in enumerate(episodes)
    ]
    with warnings.catch_warnings(action="ignore"):  # that it has no author and no env
        spaces = {key: gymnasium_space(x) for key, x in spaces.items()}
        minari.create_dataset_from_buffers(name, buffers, jpeg_encoding=False, **spaces)


def _found(name: str) -> tuple[Any, Any]:
    if importlib.util.find_spec("minari") is None:
        raise missing_extra("a Minari dataset", "data")
    minari = importlib.import_module("minari")
    try:
        has_version = minari.dataset.minari_dataset.parse_dataset_id(name)[2] is not None
    except (ValueError, TypeError):
        has_version = False
    if not has_version or ".." in name:
        raise ConfigError(f"dataset {name!r} must be a Minari id, such as 'pendulum/expert-v0'")
    return minari, minari.storage.get_dataset_path(name)
