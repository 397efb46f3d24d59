"""Each peer's own virtual environment, installed from PyPI on first use."""

import importlib.util
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parent / ".peers"

REQUIREMENTS = {
    # Rejax does not run on newer gymnax or JAX.
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "jax==0.6.2"],
    "sbx": [
        "sbx-rl==0.28.0",
        "stable-baselines3==2.9.2",
        "torch==2.13.0",
        "gymnasium[mujoco]",
        "minatar==1.0.15",
    ],
    "sb3": [
        "stable-baselines3==2.9.2",
        "torch==2.13.0",
        "minatar==1.0.15",
        "ale-py",
        "opencv-python-headless",
        "envpool==1.2.5",
        "PyQt5-Qt5; sys_platform == 'linux' and platform_machine == 'x86_64'",
        "optuna==5.1.0",
        "gymnasium-robotics==1.4.2",
        "mujoco==3.17.0",
        "supersuit==3.11.0",
        "mpe2==1.2.0",
        "onnxscript",
    ],
    "d3rlpy": ["d3rlpy==2.8.1", "torch==2.13.0"],
}


def python_for(library: str) -> str | None:
    if library == "jaxrl":
        return sys.executable
    if library == "torch":  # A machine with a GPU may have no network, so this installs nothing.
        if importlib.util.find_spec("torch"):
            return sys.executable
        return str(ROOT / "sb3/bin/python") if (ROOT / "sb3/installed.txt").exists() else None
    folder, wanted = ROOT / library, "\n".join(REQUIREMENTS[library])
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted:
        print(f"installing {library} into {folder}", file=sys.stderr)
        venv.create(folder, clear=True, with_pip=True, symlinks=True)
        command = [python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[library]]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"could not install {library} (--no-peers skips it):\n{done.stderr}")
        installed.write_text(wanted)
    return str(python)
