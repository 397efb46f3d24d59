"""The IMPALA CNN's forward and backward pass in PyTorch, in float32, with no optimiser.

The tuned variant puts channels last, and adds up the gradients of 32 frames at a time.
"""

import torch
from common import finish, peak_mib, read_job, timed, variant
from torch_networks import impala_cnn

settings, (seed,) = read_job(assumed={"network": "impala_cnn", "compute_dtype": "float32"})
torch.manual_seed(seed)
layout = torch.channels_last if variant() == "tuned" else torch.contiguous_format
network = impala_cnn(15).to(memory_format=layout)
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
