"""`jaxrl export`."""

from jaxrl.cli.flags import add_run_flags
from jaxrl.cli.parsing import Parser
from jaxrl.runs.exports.exporting import export
from jaxrl.runs.loading import load_policy
from jaxrl.runs.store.paths import as_folder


def main(argv: list[str]) -> None:
    parser = Parser(prog="jaxrl export", description="Write a policy that runs without jaxrl.")
    add_run_flags(parser)
    parser.add_argument("--output", "-o", metavar="FILE", help="ONNX or zip [RUN/policy.zip]")
    flags = parser.parse_args(argv)
    output = as_folder(flags.run) / "policy.zip" if flags.output is None else flags.output
    files = export(load_policy(flags.run, checkpoint=flags.checkpoint), output, greedy=flags.greedy)
    print(f"saved in {', '.join(map(str, files)) if files[1:] else output}")
