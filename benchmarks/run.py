"""Time jaxrl beside its peers, on the same settings and in the same run.

Each measurement is a fresh process, and the libraries take turns, so that a busy spell on the
machine falls on all of them. docs/benchmarks.md has the method and the latest figures.
"""

import argparse
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cases import CASES, SUITES, Case, Entrant
from peers import python_for
from report import hidden_by_lag, tables

HERE = Path(__file__).parent
FORMAT_VERSION = 1
_REPEATS = {"gpu": 1, "solve": 5}
_UNMEASURED = {"compile_seconds": None, "peak_mib": None, "returns": []}


def settings_for(case: Case, steps: int | None) -> dict[str, Any]:
    """The preset's every setting, with a whole number of updates so that all libraries agree."""
    import jaxrl
    from jaxrl.core.config.settings import settings_of

    # The libraries scale rewards and pixels in different ways, which would not be the same work.
    preset = jaxrl.load_config(case.preset)
    scalers = ("normalize_returns", "normalize_rewards", "normalize_pixels")
    changes = case.changes | {name: False for name in scalers if hasattr(preset, name)}
    if "normalize_rewards" in changes or preset.env.endswith("-MinAtar"):
        changes["normalize_observations"] = False
    config = jaxrl.load_config(case.preset, **changes, **({"total_steps": steps} if steps else {}))
    whole = min(config.last_step, config.total_steps)
    fields = {name: getattr(config, name) for name in settings_of(type(config))}
    return fields | {"algorithm": config.algorithm, "total_steps": whole}


def rehearsed(case: Case) -> Case:
    """With no accelerator, a case that is meant for one is cut down to prove that it runs."""
    from jaxrl.ops.kernels.plugins import will_use_accelerator

    if case.rehearsal is None or will_use_accelerator():
        return case._replace(rehearsal=None)
    changes = case.changes | case.rehearsal
    steps = changes.pop("total_steps")
    return case._replace(changes=changes, short_steps=steps, seeds=min(case.seeds, 8))


def is_installed(name: str, case: Case) -> bool:
    """Whether what a case needs is. It says so if not."""
    import jaxrl
    from jaxrl.core.registry import LIBRARIES

    env = case.changes.get("env", jaxrl.load_config(case.preset).env)
    extra, workers = env.partition(":")[0], {x.worker for x in case.entrants}
    module = "mpe2" if extra == "pettingzoo" else LIBRARIES.get(extra)
    if "gymnasium_robotics" in env and importlib.util.find_spec("gymnasium_robotics") is None:
        print(f"{name} is left out; `pip install gymnasium-robotics` adds it", file=sys.stderr)
        return False
    if "tune" in workers:
        extra, module = "tune", "optuna"
    elif extra == "envpool" and "host" in workers:
        extra, module = "procgen", "envpool"
    if module and importlib.util.find_spec(module) is None:
        print(f"{name} is left out; `pip install '.[{extra}]'` adds it", file=sys.stderr)
        return False
    return True


def measure(
    python: str, who: Entrant, case: Case, settings: dict[str, Any], repeat: int
) -> dict[str, Any]:
    seeds = range(repeat * case.seeds, (repeat + 1) * case.seeds)
    # A cached program would hide the compile time.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    environment |= {"JAXRL_KERNELS": "accelerator"} if case.rehearsal else {}
    with tempfile.TemporaryDirectory() as folder:
        own = who.changes
        own = own | {"folder": folder, "started_at": time.time()} if "score" in own else own
        job = {"settings": settings | own, "seeds": list(seeds), "variant": who.variant}
        command = [python, str(HERE / "workers" / f"run_{who.worker}.py"), json.dumps(job)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{who.label} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def refuse_other_device(ours: dict[str, Any], theirs: dict[str, Any], who: Entrant) -> None:
    if ours["device"] != theirs["device"]:
        sys.exit(
            f"{who.label} ran on {theirs['device']} and jaxrl on {ours['device']}; install its "
            "build for that device, or leave it out with --no-peers"
        )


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
    parser.add_argument(
        "--repeats", type=positive, help="each with new seeds [2; 1 for gpu, 5 for solve]"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--full", action="store_true", help="train for each preset's whole length")
    length.add_argument("--steps", type=positive, help="train for this many steps per seed")
    parser.add_argument("--no-peers", action="store_true", help="time jaxrl alone")
    parser.add_argument("--output", type=Path, default=HERE / "results.json")
    args = parser.parse_args()

    try:
        cases = {x: rehearsed(CASES[x]) for word in args.cases for x in SUITES.get(word, [word])}
        cases = {name: case for name, case in cases.items() if is_installed(name, case)}
        settings = {
            name: settings_for(case, None if args.full else args.steps or case.short_steps)
            for name, case in cases.items()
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
    if None in pythons.values():
        print("PyTorch is left out; `pip install torch` adds it", file=sys.stderr)

    runs: list[dict[str, Any]] = []
    results = {"format_version": FORMAT_VERSION, "hardware": hardware(), "settings": settings}
    repeats = args.repeats or max(_REPEATS.get(name.partition("-")[0], 2) for name in cases)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for repeat in range(repeats):
        for name, case in cases.items():
            for who in (who for who in entrants[name] if pythons[who.venv]):
                print(f"repeat {repeat + 1}/{repeats}: {name}, {who.label}", file=sys.stderr)
                run = measure(pythons[who.venv], who, case, settings[name], repeat)
                if runs and runs[-1]["case"] == name and name in SUITES["gpu"]:
                    refuse_other_device(runs[-1], run, who)
                rivals, which = run.pop("rivals", {}), {"case": name, "repeat": repeat}
                which["rehearsal"] = case.rehearsal is not None
                runs.append(which | {"library": who.label} | run)
                for label, speed in rivals.items():
                    runs.append(which | _UNMEASURED | {"library": label, "steps_per_second": speed})
                args.output.write_text(json.dumps(results | {"runs": runs}, indent=2) + "\n")
    print(tables(runs))
    if any(case.rehearsal for case in cases.values()):
        print("\nWith no accelerator, the gpu cases were a rehearsal; their speeds mean nothing")
    for name in sorted(settings.keys() & {"lag", "split"}):
        print(f"\nIn {name}, overlapping hid {hidden_by_lag(runs, name)} of the shorter phase")
    print(f"\nEvery run, with versions and hardware, is in {args.output}")


if __name__ == "__main__":
    main()
