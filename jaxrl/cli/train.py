"""`jaxrl train`."""

import hashlib
import re
from pathlib import Path

import jax
import numpy as np

from jaxrl.cli import Parser
from jaxrl.cli.flags import add_flags, flag_of, with_flags
from jaxrl.core.config import BaseConfig
from jaxrl.core.config_files import read_fields
from jaxrl.core.errors import unknown
from jaxrl.core.settings import settings_of
from jaxrl.runs.configs import config_class, to_toml
from jaxrl.runs.evaluation import evaluate
from jaxrl.runs.tuning import tune_cpu


def train(argv: list[str]) -> None:
    parser = Parser(
        prog="jaxrl train",
        usage="jaxrl train PRESET_OR_TOML [--run-dir DIR] [--any-setting VALUE ...]",
        description="Train, or resume, and then score the policy on 100 episodes.",
        epilog="`jaxrl train PRESET_OR_TOML --help` lists every setting.",
        allow_abbrev=False,
    )
    parser.add_argument("config", metavar="PRESET_OR_TOML", help="see `jaxrl list`")
    parser.add_argument("--run-dir", metavar="DIR", help="[runs/NAME-HASH_OF_THE_SETTINGS]")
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
        known = ["--run-dir", *map(flag_of, settings_of(cls))]
        raise unknown("setting", leftover[0].partition("=")[0], known)
    if leftover:
        parser.error(f"unexpected argument {leftover[0]!r}")
    config = with_flags(cls, fields, flags)
    _run(config, _default_folder(argv[0], config) if flags.run_dir is None else flags.run_dir)


def _default_folder(source: str, config: BaseConfig) -> Path:
    """The same command finds its run again, and a changed one starts another."""
    digest = hashlib.sha256(to_toml(config).encode()).hexdigest()[:8]
    return Path("runs") / f"{config.algorithm}-{Path(source).stem}-{digest}"


def _run(config: BaseConfig, run_dir: str | Path) -> None:
    from jaxrl.runs.fitting import fit  # Orbax is slow to import, and errors should be quick.

    tune_cpu(config)
    result = fit(config, run_dir)
    key = jax.random.fold_in(jax.random.key(config.seed), 1)
    scores = evaluate(result.policy, config.env, key, env_options=config.env_options)
    returns = np.asarray(scores.returns)
    print(f"return {returns.mean():.2f} (std {returns.std():.2f}) over {len(returns)} episodes")
    print(f"saved in {run_dir}")
