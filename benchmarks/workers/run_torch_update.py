"""PPO's update with a CNN in PyTorch, on random frames that are on the device already.

Frames are stored channels last. On a GPU it has TF32, as JAX does, cuDNN's autotuning, a fused
Adam, and each gradient step as one CUDA graph. Advantages are given, where jaxrl estimates them.
The playing variant is a whole run, which fills each rollout from envpool.
"""

import numpy as np
import torch
import torch_networks
from common import finish, frames_and_actions, peak_mib, read_job, timed, variant
from pools import make_pool

settings, (seed,) = read_job(assumed={"shared_network": True, "compute_dtype": "float32"})
torch.manual_seed(seed)
has_gpu = torch.cuda.is_available()
torch.set_default_device("cuda" if has_gpu else "cpu")
torch.set_float32_matmul_precision("high" if has_gpu else "highest")
torch.backends.cudnn.benchmark = True

(channels, *sides), num_actions = frames_and_actions(settings)
network = getattr(torch_networks, settings["network"])(num_actions)
network = network.to(memory_format=torch.channels_last)
rate, epsilon = settings["learning_rate"], settings["optimizer_eps"]
optimizer = torch.optim.Adam(
    network.parameters(), rate, eps=epsilon, fused=True, capturable=has_gpu
)

rows = settings["num_envs"] * settings["rollout_length"]
frames = torch.randint(256, (rows, *sides, channels), dtype=torch.uint8)
actions, signals = torch.randint(num_actions, (rows, 1)), torch.randn(rows, 3)
chosen = torch.arange(rows // settings["num_minibatches"])


def descend() -> None:
    old_log_prob, old_value, advantage = signals[chosen].unbind(1)
    outputs = network(frames[chosen].permute(0, 3, 1, 2) / 255)
    log_probs, value, target = outputs[:, :-1].log_softmax(1), outputs[:, -1], old_value + advantage
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = (log_probs.gather(1, actions[chosen])[:, 0] - old_log_prob).exp()
    clip, value_clip = settings["clip_range"], settings["value_clip_range"]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    clipped = old_value + (value - old_value).clamp(-value_clip, value_clip)
    error = torch.maximum((value - target).square(), (clipped - target).square()) / 2
    entropy = -(log_probs.exp() * log_probs).sum(1)
    optimizer.zero_grad()
    (settings["value_coef"] * error - gain - settings["entropy_coef"] * entropy).mean().backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), settings["max_grad_norm"])
    optimizer.step()


def captured() -> torch.cuda.CUDAGraph:
    """Capturing needs a few steps on another stream first."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            descend()
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        descend()
    return graph


@torch.no_grad()
def collect() -> None:
    global seen
    by_step = [
        x.view(settings["rollout_length"], -1, *x.shape[1:]) for x in (frames, actions, signals)
    ]
    outcomes = []
    for now, action, row in zip(*by_step, strict=True):
        now.copy_(torch.as_tensor(seen).permute(0, 2, 3, 1))
        outputs = network(now.permute(0, 3, 1, 2) / 255)
        log_probs = outputs[:, :-1].log_softmax(1)
        action.copy_(log_probs.exp().multinomial(1))
        row[:, 0], row[:, 1] = log_probs.gather(1, action)[:, 0], outputs[:, -1]
        seen, reward, terminated, truncated, _ = pool.step(action[:, 0].cpu().numpy())
        outcomes.append([reward, settings["gamma"] * ~(terminated | truncated)])
    ahead, advantage = network(torch.as_tensor(seen) / 255)[:, -1], 0
    outcomes = torch.as_tensor(np.float32(outcomes))
    for t in reversed(range(len(outcomes))):
        (reward, discount), value = outcomes[t], by_step[2][t, :, 1]
        advantage = reward - value + discount * (ahead + settings["gae_lambda"] * advantage)
        by_step[2][t, :, 2], ahead = advantage, value


def learn(count: int) -> None:
    for epoch in range(count * settings["num_epochs"]):
        if pool is not None and epoch % settings["num_epochs"] == 0:
            collect()
        for part in torch.randperm(rows).view(-1, len(chosen)):
            chosen.copy_(part)
            step()
    if has_gpu:
        torch.cuda.synchronize()


pool = make_pool(settings, seed) if variant() == "playing" else None
seen = None if pool is None else pool.reset()[0]
step = captured().replay if has_gpu else descend
learn(1)
_, seconds = timed(lambda: learn(settings["total_steps"] // rows))
finish(
    ["torch"],
    device=torch.cuda.get_device_name() if has_gpu else "cpu",
    steps_per_second=settings["total_steps"] / seconds,
    peak_mib=peak_mib(),
)
