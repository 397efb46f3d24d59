"""`jaxrl table`, and the flags that it shares with `jaxrl plot`."""

import argparse
import os
from collections import defaultdict
from typing import Any

from jaxrl.cli.flags import parse_ranges
from jaxrl.cli.parsing import Parser
from jaxrl.experiments.plots.tables import FORMATS, table


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="jaxrl table",
        description="Print mean scores by algorithm and environment, and their interquartile mean.",
    )
    add_result_flags(parser)
    parser.add_argument("--format", default=FORMATS[0], metavar="|".join(FORMATS))
    flags = parser.parse_intermixed_args(argv)
    print(table(format=flags.format, **read_result_flags(flags)), end="")


def add_result_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="[LABEL=]RUN", help="a run, a sweep or a folder of them")
    text = "[eval/episode_return for scores, and episode_return for curves]"
    add("--metric", metavar="[min:]NAME", help=text)
    add("--best", action="store_true", help="keep each algorithm's or label's best setting")
    add("--until-step", type=float, metavar="N", help="leave out the rows after it")
    text = "the scores that count as 0 and 1; or a TOML file of them, or none"
    add("--normalize", nargs="+", action="extend", metavar="ENV=LOW,HIGH", help=text)


def read_result_flags(flags: argparse.Namespace) -> dict[str, Any]:
    runs = defaultdict(list)
    for label, path in map(_labelled, flags.runs):
        runs[label].append(path)
    options = {name: getattr(flags, name) for name in ("metric", "best", "until_step")}
    return options | {"runs": runs, "normalize": parse_ranges(flags.normalize)}


def _labelled(word: str) -> tuple[str, str]:
    """Labels and folders may both have "=" in them, so the folder is the longest that exists."""
    cuts = [("", word), *((word[:i], word[i + 1 :]) for i, x in enumerate(word) if x == "=")]
    for label, path in cuts:
        if path.startswith("gs://") or os.path.isdir(os.path.expanduser(path)):
            return label, path
    return cuts[0]
