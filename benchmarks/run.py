"""Time jaxrl beside its peers, on the same settings and in the same run.

Each measurement is a fresh process, and the libraries take turns, so that a busy spell on the
machine falls on all of them. docs/benchmarks.md has the method and the latest figures.
"""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cases import CASES, SUITES, Case, Entrant
from peers import python_for
from report import hidden_by_lag, table

HERE = Path(__file__).parent
FORMAT_VERSION = 1
_UNMEASURED = {"compile_seconds": None, "peak_mib": None, "returns": []}


def settings_for(case: Case, steps: int | None) -> dict[str, Any]:
    """The preset's every setting, with a whole number of updates so that all libraries agree."""
    import jaxrl

    # The libraries normalise returns in different ways, which would not be the same work.
    changes = case.changes | {"normalize_returns": False}
    config = jaxrl.load_config(case.preset, **changes, **({"total_steps": steps} if steps else {}))
    whole = min(config.last_step, config.total_steps)
    return dataclasses.asdict(config) | {"algorithm": config.algorithm, "total_steps": whole}


def measure(python: str, who: Entrant, settings: dict[str, Any], seeds: range) -> dict[str, Any]:
    job = {"settings": settings | who.changes, "seeds": list(seeds), "variant": who.variant}
    # A cached program would hide the compile time.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [python, str(HERE / "workers" / f"run_{who.worker}.py"), json.dumps(job)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{who.label} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "platform": platform.platform(),
        "python": platform.python_version(),
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=[*SUITES, *CASES],
        default=["compiled"],
        help="suites or cases [compiled]",
    )
    parser.add_argument("--repeats", type=positive, default=2, help="each with new seeds [2]")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--full", action="store_true", help="train for each preset's whole length")
    length.add_argument("--steps", type=positive, help="train for this many steps per seed")
    parser.add_argument("--no-peers", action="store_true", help="time jaxrl alone")
    parser.add_argument("--output", type=Path, default=HERE / "results.json")
    args = parser.parse_args()

    try:
        settings = {
            name: settings_for(
                CASES[name], None if args.full else args.steps or CASES[name].short_steps
            )
            for chosen in args.cases
            for name in SUITES.get(chosen, [chosen])
        }
    except ModuleNotFoundError as error:
        parser.error(f"{error}; run `pip install .` in the repository first")
    except ValueError as error:
        parser.error(str(error))
    entrants = {
        name: [who for who in CASES[name].entrants if who.venv == "jaxrl" or not args.no_peers]
        for name in settings
    }
    needed = sorted({who.venv for group in entrants.values() for who in group})
    with ThreadPoolExecutor() as pool:
        pythons = dict(zip(needed, pool.map(python_for, needed), strict=True))

    runs: list[dict[str, Any]] = []
    results = {"format_version": FORMAT_VERSION, "hardware": hardware(), "settings": settings}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for repeat in range(args.repeats):
        for name in settings:
            seeds = range(repeat * CASES[name].seeds, (repeat + 1) * CASES[name].seeds)
            for who in entrants[name]:
                print(f"repeat {repeat + 1}/{args.repeats}: {name}, {who.label}", file=sys.stderr)
                run = measure(pythons[who.venv], who, settings[name], seeds)
                rivals, which = run.pop("rivals", {}), {"case": name, "repeat": repeat}
                runs.append(which | {"library": who.label} | run)
                for label, speed in rivals.items():
                    runs.append(which | _UNMEASURED | {"library": label, "steps_per_second": speed})
                args.output.write_text(json.dumps(results | {"runs": runs}, indent=2) + "\n")
    print(table(runs))
    if "lag" in settings:
        print(f"\npolicy_lag = 1 hid {hidden_by_lag(runs)} of the shorter phase")
    print(f"\nEvery run, with versions and hardware, is in {args.output}")


if __name__ == "__main__":
    main()
