"""`jaxrl table`, and the flags that it shares with `jaxrl plot`."""

import argparse
import os
from collections import defaultdict
from typing import Any

from jaxrl.cli.flags import parse_ranges
from jaxrl.cli.parsing import Parser
from jaxrl.plots.reports import FORMATS, table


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
    add("--metric", default="episode_return", metavar="[min:]NAME", help="[episode_return]")
    add("--best", action="store_true", help="keep each algorithm's or label's best setting")
    add("--until-step", type=float, metavar="N", help="leave out the rows after it")
    text = "the scores that count as 0 and 1; or a TOML file of them, or none"
    add("--normalize", nargs="+", action="extend", metavar="ENV=LOW,HIGH", help=text)


def read_result_flags(flags: argparse.Namespace) -> dict[str, Any]:
    runs = defaultdict(list)
    for word in flags.runs:
        # The folders of a sweep's members have "=" in their names.
        label, equals, path = word.partition("=")
        has_label = equals and "/" not in label and not os.path.exists(word)
        runs[label if has_label else ""].append(path if has_label else word)
    options = {name: getattr(flags, name) for name in ("metric", "best", "until_step")}
    return options | {"runs": runs, "normalize": parse_ranges(flags.normalize)}
