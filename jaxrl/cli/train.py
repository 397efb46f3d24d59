"""`jaxrl train`."""

import argparse
import dataclasses
import hashlib
import re
from pathlib import Path

import jax

from jaxrl.cli import Parser
from jaxrl.cli.evaluate import envs_of, print_scores
from jaxrl.cli.flags import add_flags, with_flags
from jaxrl.core.config import BaseConfig
from jaxrl.core.config_files import read_fields
from jaxrl.core.errors import unknown
from jaxrl.core.settings import checked, settings_of
from jaxrl.runs import hosts
from jaxrl.runs.configs import config_class, to_toml
from jaxrl.runs.fitting import fit
from jaxrl.runs.tuning import tune_cpu

_FIT_FLAGS = ("init_from", "checkpoint_every_steps", "checkpoint_every_minutes", "keep_checkpoints")


def train(argv: list[str]) -> None:
    parser = Parser(
        prog="jaxrl train",
        usage="jaxrl train PRESET_OR_TOML [--run-dir DIR] [--any-setting VALUE ...]",
        description="Train, or resume, and then score the policy.",
        epilog="`jaxrl train PRESET_OR_TOML --help` lists every setting.",
        allow_abbrev=False,
    )
    parser.add_argument("config", metavar="PRESET_OR_TOML", help="see `jaxrl list`")
    _add_job_flags(parser)
    if not argv or argv[0].startswith("-"):
        parser.parse_known_args(argv)  # answers --help
        parser.error("the preset or TOML file must come first")
    argv = [
        argv[0],
        *(re.sub(r"^--\w[\w-]*", lambda m: m[0].replace("_", "-"), a) for a in argv[1:]),
    ]

    algorithm, fields = read_fields(argv[0])
    cls = config_class(algorithm)
    add_flags(parser, cls, fields)
    # Otherwise argparse takes -1e-3 for a flag, and the setting's own error is never seen.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)")
    flags, leftover = parser.parse_known_args(argv)
    if leftover and leftover[0].startswith("--"):
        raise unknown("setting", leftover[0].partition("=")[0], parser._option_string_actions)
    if leftover:
        parser.error(f"unexpected argument {leftover[0]!r}")
    config = with_flags(cls, fields, flags)
    checked("--eval-episodes", flags.eval_episodes, int, at_least=0)
    cluster = (flags.coordinator, flags.num_processes, flags.process_id)
    if flags.distributed or cluster != (None, None, None):
        hosts.join(*cluster)
        tune_cpu(config)
        if config.num_devices == 1:
            config = dataclasses.replace(config, num_devices=jax.device_count())
    else:
        tune_cpu(config)
    folder = _default_folder(argv[0], config, flags.init_from)
    _run(config, folder if flags.run_dir is None else flags.run_dir, flags)


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run-dir", metavar="DIR", help="a folder or gs:// path [runs/NAME-HASH_OF_THE_SETTINGS]")
    add("--init-from", metavar="RUN", help="start from another run's latest policy")
    add("--checkpoint-every-steps", type=number, metavar="N", help="[never]")
    add("--checkpoint-every-minutes", type=number, metavar="X", help="[5]")
    add("--keep-checkpoints", type=number, metavar="N", help="the latest, beside the best [2]")
    add("--eval-episodes", type=int, default=100, metavar="N", help="at the end; 0 skips [100]")
    add = parser.add_argument_group("several hosts, which all run the same command").add_argument
    add("--distributed", action="store_true", help="find the other hosts of a TPU pod or Slurm job")
    add("--coordinator", metavar="HOST:PORT", help="or name process 0's address, with:")
    add("--num-processes", type=int, metavar="N")
    add("--process-id", type=int, metavar="I", help="from 0")


def number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def _default_folder(source: str, config: BaseConfig, init_from: str | None) -> Path:
    """The same command finds its run again, in any release, and a changed one starts another."""
    defaults = type(config)()
    unused = [
        name
        for name, setting in settings_of(type(config)).items()
        if setting.added and getattr(config, name) == getattr(defaults, name)
    ]
    text = to_toml(config, without=unused) + (init_from or "")
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return Path("runs") / f"{config.algorithm}-{Path(source).stem}-{digest}"


def _run(config: BaseConfig, run_dir: str | Path, flags: argparse.Namespace) -> None:
    options = {name: x for name in _FIT_FLAGS if (x := getattr(flags, name)) is not None}
    result, is_first = fit(config, run_dir, **options), jax.process_index() == 0
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()  # The others would time out waiting for the first to score.
    if is_first:
        if flags.eval_episodes:
            print_scores(result.policy, envs_of(config), config.seed, flags.eval_episodes)
        print(f"saved in {run_dir}")
