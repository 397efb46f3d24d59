"""`jaxrl tune`."""

import importlib.util
import math
from functools import partial
from typing import Any

from jaxrl.cli.cpu import tune_cpu_for
from jaxrl.cli.flags import default_folder, parse_config, parse_lists, parse_ranges
from jaxrl.cli.parsing import Parser
from jaxrl.core.criteria import RETURN
from jaxrl.core.text import assignments
from jaxrl.experiments.searches import searching

_OPTIONS = ("seeds", "envs", "rank_by", "rounds", "population", "eval_episodes")


def main(argv: list[str]) -> int:
    config, flags = parse_config(_parser(), argv)
    lists = parse_lists("--search", flags.search, "NAME=log(A,B), NAME=uniform(A,B) or NAME=A,B,C")
    search: dict[str, Any] = {n: x[0] if _is_range(x) else x for n, x in lists.items()}
    options = {name: x for name in _OPTIONS if (x := getattr(flags, name)) is not None}
    options["normalize"] = parse_ranges(flags.normalize)
    tune_cpu_for([config], max(flags.trials, 1))

    folder = flags.run_dir
    if folder is None:
        more = ",".join(sorted(assignments(search | options)))
        folder = default_folder(flags.config, config, more, prefix="tune-")
    if not flags.prune and importlib.util.find_spec("optuna"):
        options["pruner"] = importlib.import_module("optuna").pruners.NopPruner()
    sizes = {name: getattr(flags, name) for name in ("trials", "final_seeds", "trials_at_once")}
    found = searching.tune(config, folder, search, **options, **sizes)
    print(f"{found}\nsaved in {folder}; train the winner with `jaxrl train {folder}/best.toml`")
    return int(found.score is not None and math.isnan(found.score.value))


def _is_range(values: list[Any]) -> bool:
    return len(values) == 1 and isinstance(values[0], str) and "(" in values[0]


def _parser() -> Parser:
    parser = Parser(
        prog="jaxrl tune",
        usage='jaxrl tune PRESET_OR_TOML --search "NAME=log(LOW,HIGH)" ... [--any-setting VALUE]',
        description="Search, or resume a search, for settings. Then score the best on fresh seeds.",
    )
    add, many = parser.add_argument, partial(parser.add_argument, nargs="+", action="extend")
    many("--search", default=[], metavar="NAME=RANGE", help="log(A,B), uniform(A,B) or A,B,C")
    add("--trials", type=int, default=64, metavar="N", help="[64]")
    add("--seeds", type=int, metavar="N", help="for each trial, counting from --seed [2]")
    add("--final-seeds", type=int, default=8, metavar="N", help="others, for the winner [8]")
    many("--envs", metavar="NAME", help="score each trial on all of these [--env]")
    many("--normalize", metavar="ENV=LOW,HIGH", help="their scores that count as 0 and 1")
    add("--rank-by", metavar="[min:]METRIC", help=f"[{RETURN}]")
    add("--eval-episodes", type=int, metavar="N", help="after each round [20]")
    add(
        "--rounds",
        type=int,
        metavar="N",
        help="times that a trial is scored [5, or 16 in a population]",
    )
    add("--no-prune", dest="prune", action="store_false", help="train every trial to the end")
    add("--population", action="store_true", default=None, help="population-based training")
    add("--trials-at-once", type=int, metavar="N", help="[as many as keep the devices busy]")
    add("--run-dir", metavar="DIR", help="[runs/tune-NAME-HASH_OF_THE_SEARCH]")
    return parser
