"""Time jaxrl beside Rejax and Stable-Baselines3, on the same settings and in the same run.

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
from typing import Any, NamedTuple

from peers import python_for
from report import table

HERE = Path(__file__).parent
FORMAT_VERSION = 1


class Case(NamedTuple):
    preset: str
    seeds: int
    short_steps: int  # per seed, unless --full
    peers: tuple[str, ...]


CASES = {
    "ppo-cartpole": Case("ppo/cartpole", 1, 76_800, ("rejax", "sb3")),
    "ppo-cartpole-16": Case("ppo/cartpole", 16, 51_200, ("rejax",)),
    "ppo-breakout": Case("ppo/breakout", 1, 163_840, ("rejax", "sb3")),
    "ppo-breakout-16": Case("ppo/breakout", 16, 32_768, ("rejax",)),
    "a2c-cartpole": Case("a2c/cartpole", 1, 102_400, ("sb3",)),
}


def settings_for(case: Case, steps: int | None) -> dict[str, Any]:
    """The preset's every setting, with a whole number of updates so that all libraries agree."""
    import jaxrl

    # The libraries normalise returns in different ways, which would not be the same work.
    config = jaxrl.load_config(
        case.preset, normalize_returns=False, **({"total_steps": steps} if steps else {})
    )
    whole = config.num_updates * config.steps_per_update
    return dataclasses.asdict(config) | {"algorithm": config.algorithm, "total_steps": whole}


def measure(python: str, library: str, settings: dict[str, Any], seeds: range) -> dict[str, Any]:
    job = json.dumps({"settings": settings, "seeds": list(seeds)})
    # A cached program would hide the compile time.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [python, str(HERE / "workers" / f"run_{library}.py"), job]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed:\n{done.stderr}")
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
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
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
            for name in args.cases
        }
    except ModuleNotFoundError as error:
        parser.error(f"{error}; run `pip install .` in the repository first")
    except ValueError as error:
        parser.error(str(error))
    libraries = {
        name: ("jaxrl", *(() if args.no_peers else CASES[name].peers)) for name in settings
    }
    needed = sorted(set().union(*libraries.values()))
    with ThreadPoolExecutor() as pool:
        pythons = dict(zip(needed, pool.map(python_for, needed), strict=True))

    runs: list[dict[str, Any]] = []
    results = {"format_version": FORMAT_VERSION, "hardware": hardware(), "settings": settings}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for repeat in range(args.repeats):
        for name in settings:
            seeds = range(repeat * CASES[name].seeds, (repeat + 1) * CASES[name].seeds)
            for library in libraries[name]:
                print(f"repeat {repeat + 1} of {args.repeats}: {name}, {library}", file=sys.stderr)
                run = measure(pythons[library], library, settings[name], seeds)
                runs.append({"case": name, "library": library, "repeat": repeat, **run})
                args.output.write_text(json.dumps(results | {"runs": runs}, indent=2) + "\n")
    print(table(runs))
    print(f"\nEvery run, with versions and hardware, is in {args.output}")


if __name__ == "__main__":
    main()
