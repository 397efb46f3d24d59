"""Time one action of a 256 x 256 policy in onnxruntime, from jaxrl's export and from PyTorch's."""

import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from peers import python_for

import jaxrl

# The same steps: normalise, clip, two layers, and the likeliest action.
TORCH = """
import sys, torch
from torch import nn

class Policy(nn.Sequential):
    mean, std = torch.rand(4), 1 + torch.rand(4)

    def forward(self, x):
        return super().forward(((x - self.mean) / self.std).clip(-10, 10)).argmax(-1)

layers = nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2)
torch.onnx.export(
    Policy(*layers).eval(), (torch.zeros(2, 4),), sys.argv[1], input_names=["observation"],
    dynamic_shapes=[{0: "batch"}], external_data=False,
)
"""


def main() -> None:
    config = jaxrl.ppo.Config(hidden_sizes=(256, 256), total_steps=1024)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (Path(folder, f"{name}.onnx") for name in ("jaxrl", "PyTorch"))
        jaxrl.export(jaxrl.ppo.make_train(config)(jax.random.key(0)).policy, ours, greedy=True)
        subprocess.run([python_for("sb3"), "-c", TORCH, theirs], check=True, capture_output=True)
        sessions = {x.stem: onnxruntime.InferenceSession(x, options) for x in (ours, theirs)}
    given, times = {"observation": np.ones((1, 4), np.float32)}, {name: [] for name in sessions}
    for _ in range(30):
        for name, x in sessions.items():
            times[name].append(timeit.timeit(lambda x=x: x.run(None, given), number=1000))
    for name, each in times.items():
        print(f"{name}: {1000 * statistics.median(each):.1f} microseconds")


if __name__ == "__main__":
    main()
