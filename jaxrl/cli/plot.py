"""`jaxrl plot`."""

import argparse

from jaxrl.cli.parsing import Parser
from jaxrl.cli.table import add_result_flags, read_result_flags
from jaxrl.experiments.plots.plotting import plot


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="jaxrl plot",
        description="Draw learning curves, with a panel per environment and a band over seeds.",
    )
    add = parser.add_argument
    add_result_flags(parser)
    add("--output", "-o", default="plot.png", metavar="FILE", help="PNG, PDF or SVG [plot.png]")
    add("--smooth", type=int, default=1, metavar="N", help="rows to average [1]")
    add(
        "--aggregate",
        action=argparse.BooleanOptionalAction,
        help="the mean normalised score and the interquartile mean [with several environments]",
    )
    add("--profile", action="store_true", help="add the share of runs above each score")
    add("--improvement", action="store_true", help="add the chance that one curve beats another")
    add("--goals", action="store_true", help="draw one AMIGo run's goal distribution instead")
    flags = parser.parse_intermixed_args(argv)
    if flags.goals and len(flags.runs) > 1:
        parser.error("--goals takes one run")
    if flags.goals:
        from jaxrl.amigo.plotting import plot_goals  # which needs JAX's slow imports

        plot_goals(flags.runs[0], flags.output)
    else:
        own = ("output", "smooth", "aggregate", "profile", "improvement")
        plot(**read_result_flags(flags), **{name: getattr(flags, name) for name in own})
    print(f"saved in {flags.output}")
