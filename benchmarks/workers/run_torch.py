"""The IMPALA CNN's forward and backward pass in PyTorch, in float32, with no optimiser.

The tuned variant puts channels last, and adds up the gradients of 32 frames at a time.
"""

import torch
from common import finish, peak_mib, read_job, timed, variant
from torch import nn


class Residual(nn.Sequential):
    def __init__(self, depth: int) -> None:
        inner, outer = (nn.Conv2d(depth, depth, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), inner, nn.ReLU(inplace=True), outer)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


settings, (seed,) = read_job(assumed={"network": "impala_cnn", "compute_dtype": "float32"})
torch.manual_seed(seed)
layers = []
for before, depth in [(3, 16), (16, 32), (32, 32)]:
    layers += [nn.Conv2d(before, depth, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
    layers += [Residual(depth), Residual(depth)]
heads = [nn.ReLU(), nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 15 + 1)]
layout = torch.channels_last if variant() == "tuned" else torch.contiguous_format
network = nn.Sequential(*layers, *heads).to(memory_format=layout)
size = settings["num_envs"] * settings["rollout_length"] // settings["num_minibatches"]
frames = torch.randint(256, (size, 3, 64, 64), dtype=torch.uint8)


def differentiate(count: int) -> None:
    for _ in range(count):
        network.zero_grad()
        for part in frames.split(32 if variant() == "tuned" else size):
            network(part.contiguous(memory_format=layout) / 255).square().mean().backward()


differentiate(1)
_, seconds = timed(lambda: differentiate(settings["total_steps"] // size))
finish(
    ["torch"],
    device="cpu",
    steps_per_second=settings["total_steps"] / seconds,
    peak_mib=peak_mib(),
)
