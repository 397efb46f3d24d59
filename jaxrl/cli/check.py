"""`jaxrl check`."""

import json

import jax

from jaxrl.cli.flags import parse_config
from jaxrl.cli.parsing import Parser
from jaxrl.core.text import columns, size
from jaxrl.experiments.checks.checking import Report, check
from jaxrl.experiments.checks.targets import target_named
from jaxrl.ops.kernels.plugins import is_installed
from jaxrl.runs.store.paths import as_file, write_whole


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="jaxrl check",
        usage="jaxrl check PRESET_OR_TOML --target NAME [--any-setting VALUE ...]",
        description="Tell, with no accelerator at hand, whether a job compiles and fits on one.",
    )
    add = parser.add_argument
    add("--target", default="h100", metavar="NAME", help="h100-8, v5e-256 or the like [h100]")
    add("--json", action="store_true", help="print the figures as one JSON object")
    add("--dump", metavar="FILE", help="write the text of the programs")
    add("--no-compile", action="store_true", help="only lower and estimate, which is quicker")
    config, flags = parse_config(parser, argv)
    target = target_named(flags.target)
    dump = None if flags.dump is None else as_file(flags.dump, "--dump")

    jax.config.update("jax_platforms", "cpu")  # A real backend may ask the network for its peers.
    report, text = check(config, target, may_compile=not flags.no_compile)
    if dump is not None:
        write_whole(dump, text.encode())
    method = "compiled; the figures are the compiler's"
    if not report.compiled:
        method = "lowered only; the figures are estimates from the shapes"
        if not is_installed(target.platform):
            method += f" (to compile, run `pip install '.[{target.platform}]'` in a clone of jaxrl)"
    print(
        json.dumps(report._asdict() | {"method": method}) if flags.json else _table(report, method)
    )
    return 0 if report.fits else 1


def _table(report: Report, method: str) -> str:
    devices = f"{report.num_devices} device" + "s" * (report.num_devices > 1)
    rows = [
        ("target", f"{report.target}, on {devices}"),
        ("method", method),
        ("memory per device", f"{size(report.bytes_per_device)} of {size(report.bytes_available)}"),
        ("exchanged per update", size(report.bytes_exchanged)),
        ("host trips per step", f"{report.host_trips_per_step:g}"),
    ]
    if report.kernels_per_update:
        rows.append(("kernels per update", f"{report.kernels_per_update:,}"))
    unsure = (
        f"unknown, since an estimate can be too low; compile it to find out, or: {report.advice}"
    )
    verdict = {True: "yes", False: f"no: {report.advice}", None: unsure}[report.fits]
    return columns([*rows, ("fits", verdict)])
