"""`jaxrl train`."""

import argparse
import contextlib
import dataclasses
import threading
from pathlib import Path

import jax

from jaxrl.cli.cpu import tune_cpu_for
from jaxrl.cli.eval import print_scores
from jaxrl.cli.flags import default_folder, parse_config, step_or_name, stored_run
from jaxrl.cli.parsing import Parser
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.exits import exit_now, say_error
from jaxrl.runs.fitting import fit
from jaxrl.runs.options import Cadence
from jaxrl.runs.process import cluster
from jaxrl.runs.rescoring import envs_of
from jaxrl.runs.store.checkpoints import saved_steps
from jaxrl.runs.store.outcomes import write_evaluation
from jaxrl.runs.store.paths import as_folder
from jaxrl.training.evaluation import MOST_EPISODES

_SECONDS_TO_TELL = 20
_FIT_FLAGS = {"init_from", "init_checkpoint", "init_parts", "rank_by", "keep_checkpoints"}
_FIT_FLAGS |= {*Cadence._fields} - {"eval_episodes"}


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="jaxrl train",
        usage="jaxrl train PRESET_OR_TOML_OR_RUN [--run-dir DIR] [--any-setting VALUE ...]",
        description="Train, or resume, and then score the policy.",
    )
    _add_job_flags(parser)
    try:
        if any(word.startswith("--import") for word in argv):  # which may start JAX
            _join(_host_flags(argv))
        config, flags = parse_config(parser, argv)
    except ConfigError as error:
        _tell_the_others(argv, error)
        raise
    checked("--eval-episodes", flags.eval_episodes, int, at_least=0, at_most=MOST_EPISODES)
    has_peers = _join(flags)
    if jax.distributed.is_initialized():
        cluster.compare_starts()
    tune_cpu_for([config], 1)
    if has_peers and config.num_devices == 1:
        learning = max(jax.device_count() - config.num_actor_devices, 1)
        config = dataclasses.replace(config, num_devices=learning)
    start = (flags.init_from, flags.init_checkpoint, *(flags.init_parts or ()))
    more = " ".join(str(x) for x in start if x)
    folder = stored_run(flags.config) or default_folder(flags.config, config, more)
    _run(config, folder if flags.run_dir is None else flags.run_dir, flags)


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run-dir", metavar="DIR", help="a folder or gs:// path [runs/NAME-HASH_OF_THE_SETTINGS]")
    add("--init-from", metavar="RUN", help="start from what another run has learned")
    add("--init-checkpoint", type=step_or_name, metavar="latest|best|STEP", help="of that run")
    add("--init-parts", nargs="+", metavar="PART", help="to take from that run [all]")
    add("--checkpoint-every-steps", type=number, metavar="N", help="[never]")
    add("--checkpoint-every-minutes", type=number, metavar="X", help="[5]")
    add("--checkpoint-every-episodes", type=number, metavar="N", help="[never]")
    add("--keep-checkpoints", type=number, metavar="N", help="the latest, beside the best [2]")
    add("--eval-every-steps", type=number, metavar="N", help="score, to pick the best [never]")
    add("--rank-by", metavar="[min:]METRIC", help="what picks the best checkpoint [the return]")
    add("--eval-episodes", type=int, default=100, metavar="N", help="then and at the end [100]")
    _add_host_flags(parser)


def _add_host_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts, which all run the same command").add_argument
    add("--distributed", action="store_true", help="find the other hosts of a TPU pod or Slurm job")
    add("--coordinator", metavar="HOST:PORT", help="or name process 0's address, with:")
    add("--num-processes", type=int, metavar="N")
    add("--process-id", type=int, metavar="I", help="from 0")


def _host_flags(argv: list[str]) -> argparse.Namespace:
    _add_host_flags(parser := Parser(prog="jaxrl train", add_help=False, imports=False))
    return parser.parse_known_args(argv)[0]


def _join(flags: argparse.Namespace) -> bool:
    peers = (flags.coordinator, flags.num_processes, flags.process_id)
    has_peers = flags.distributed or peers != (None, None, None)
    if has_peers and not jax.distributed.is_initialized():
        cluster.join(*peers)
    return has_peers


def _tell_the_others(argv: list[str], error: ConfigError) -> None:
    """A command typed on each host may be wrong on just one, for which the rest would wait."""
    try:
        flags = _host_flags(argv)
    except ConfigError:
        return
    if flags.coordinator is None and not jax.distributed.is_initialized():
        return

    def tell() -> None:
        with contextlib.suppress(Exception):
            _join(flags)
            cluster.compare_starts(str(error))
            jax.distributed.shutdown()

    (thread := threading.Thread(target=tell, daemon=True)).start()
    thread.join(_SECONDS_TO_TELL)
    if thread.is_alive():  # Python would wait for it to connect.
        say_error(error)
        exit_now(2)


def number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def _run(config: RunConfig, run_dir: str | Path, flags: argparse.Namespace) -> None:
    options = {name: x for name in _FIT_FLAGS if (x := getattr(flags, name)) is not None}
    if flags.eval_every_steps is not None:
        options["eval_episodes"] = flags.eval_episodes
    result, is_first = fit(config, run_dir, **options), jax.process_index() == 0
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()  # The others would time out waiting for the first to score.
    if is_first:
        if flags.eval_episodes and config.env:
            play = {"num_episodes": flags.eval_episodes, "log_info": config.log_info}
            means = print_scores(result.policy, envs_of(config), config.seed, **play)
            write_evaluation(folder := as_folder(run_dir), saved_steps(folder)[-1], means)
        print(f"saved in {run_dir}")
