"""`jaxrl sweep`."""

import itertools
from functools import partial
from typing import Any

from jaxrl.cli.cpu import tune_cpu_for
from jaxrl.cli.flags import default_folder, parse_config, parse_lists, parse_options
from jaxrl.cli.parsing import Parser, after_imports
from jaxrl.core.criteria import RETURN
from jaxrl.core.errors import DivergedError
from jaxrl.experiments.plots.figures import figure_file
from jaxrl.experiments.plots.plotting import plot
from jaxrl.experiments.sweeps import sweeping
from jaxrl.experiments.sweeps.grid import Base, expand


def main(argv: list[str]) -> None:
    argv = after_imports("jaxrl sweep", argv)
    sources = list(itertools.takewhile(lambda word: not word.startswith("-"), argv))
    bases, rest = [], argv[len(sources) :]
    for words in [[source, *rest] for source in sources] or [rest]:
        config, flags = parse_config(_parser(), words)
        bases.append(Base(config, frozenset(vars(flags)), flags.config if sources[1:] else ""))
    figure = flags.plot and figure_file(flags.plot)
    vary = parse_lists("--vary", flags.vary, "NAME=A,B,C")
    variants = [
        {name.replace("-", "_"): x for name, x in parse_options("--variant", words).items()}
        for words in flags.variant
    ]
    source: Any = bases if bases[1:] else bases[0]
    configs = [point.config for point in expand(source, flags.seeds, vary, variants or None)]
    tune_cpu_for(configs, len(configs))

    folder = flags.run_dir
    if folder is None:
        others = [default_folder(x.name, x.config, "").name for x in bases[1:]]
        more = ",".join([*sorted(set(vary).union(*variants)), *others])
        folder = default_folder(sources[0], bases[0].config, more, prefix="sweep-")
    options = {
        x: getattr(flags, x) for x in ("seeds", "rank_by", "eval_every_steps", "eval_episodes")
    }
    found = sweeping.sweep(source, folder, vary=vary, variants=variants or None, **options)
    print(f"{found}\nsaved in {folder}")
    if all(member.diverged_at for member in found.members):
        raise DivergedError(found.members[0].diverged_at or 0)
    if figure:
        plot(folder, figure)
        print(f"drawn in {figure}")


def _parser() -> Parser:
    parser = Parser(
        prog="jaxrl sweep",
        usage="jaxrl sweep PRESET_OR_TOML ... [--seeds N] [--vary NAME=A,B ...] [--SETTING VALUE]",
        description="Train, or resume, every combination of seeds and settings, and rank them.",
    )
    add, many = parser.add_argument, partial(parser.add_argument, nargs="+", default=[])
    add("--seeds", type=int, default=1, metavar="N", help="counting from --seed [1]")
    many("--vary", action="extend", metavar="NAME=A,B", help="of a setting or algorithm")
    many("--variant", action="append", metavar="NAME=VALUE", help="settings to try together")
    add("--run-dir", metavar="DIR", help="[runs/sweep-NAME-HASH_OF_THE_OTHER_SETTINGS]")
    add("--rank-by", default=RETURN, metavar="[min:]METRIC", help=f"[{RETURN}]")
    add("--eval-every-steps", type=float, metavar="N", help="score during training too [never]")
    add("--eval-episodes", type=int, default=100, metavar="N", help="to rank by [100]")
    add("--plot", metavar="FILE", help="then draw the curves, as `jaxrl plot` does")
    return parser
