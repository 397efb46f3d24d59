"""The attention agent and its REINFORCE update in PyTorch, for one worker, in float32.

It keeps the graph while it acts, so it runs each step forward once, and its memory grows with the
episode. The tuned variant puts channels last.
"""

import math

import ale_py
import gymnasium
import torch
from common import finish, peak_mib, read_job, timed, variant
from torch import nn

HEADS, KEYS, BASIS, ACTIONS = 4, 8, 64, 18


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        first, second = nn.Conv2d(3, 32, 8, 4, (3, 2)), nn.Conv2d(32, 64, 4, 2, (2, 1))
        self.vision = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())
        self.gates = nn.Conv2d(64 + 128, 4 * 128, 3, padding=1)
        asked, answered = HEADS * (KEYS + BASIS), HEADS * (128 - KEYS + BASIS)
        self.ask = nn.Sequential(
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Linear(128, asked),
            nn.ReLU(),
            nn.Linear(asked, asked),
        )
        self.digest = nn.Sequential(
            nn.Linear(answered + asked + ACTIONS + 1, 512), nn.ReLU(), nn.Linear(512, 256)
        )
        self.core, self.heads = nn.LSTMCell(256, 256), nn.Linear(256, ACTIONS + 1)
        down, across = (
            torch.cos(math.pi * torch.outer(torch.arange(1, n + 1), torch.arange(1, 9)) / n)
            for n in (27, 20)
        )
        self.basis, self.start = torch.kron(down, across), nn.Parameter(torch.randn(HEADS, KEYS))
        self.scales = torch.tensor([4.0] * KEYS + [1 / 64] * BASIS)

    def forward(self, frame: torch.Tensor, feedback: torch.Tensor, state: tuple) -> tuple:
        seen, cell, core = state
        gates = self.gates(torch.cat([self.vision(frame / 255), seen], 1))
        enter, keep, new, show = gates.chunk(4, 1)
        cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
        seen = show.sigmoid() * cell.tanh()

        places = seen[0].flatten(1).T
        queries = self.ask(core[0]).view(HEADS, -1) + nn.functional.pad(self.start, (0, BASIS))
        maps = (queries * self.scales @ torch.cat([places[:, :KEYS], self.basis], 1).T).softmax(-1)
        answers = maps @ torch.cat([places[:, KEYS:], self.basis], 1)
        core = self.core(self.digest(torch.cat([answers.ravel(), queries.ravel(), feedback])), core)
        return self.heads(core[0])[:ACTIONS], (seen, cell, core)


def update(length: int) -> None:
    blank = torch.zeros(1, 128, 27, 20).contiguous(memory_format=layout)
    state, feedback = (blank, blank, (torch.zeros(256),) * 2), torch.zeros(ACTIONS + 1)
    frame, log_probs, returns = env.reset()[0], [], []
    for _ in range(length):
        pixels = torch.from_numpy(frame).permute(2, 0, 1)[None].contiguous(memory_format=layout)
        logits, state = agent(pixels, feedback, state)
        action = int(torch.multinomial(logits.softmax(-1), 1))
        frame, reward, ended, _, _ = env.step(action)
        frame = env.reset()[0] if ended else frame
        feedback = torch.tensor([float(i == action) for i in range(ACTIONS)] + [reward])
        log_probs.append(logits.log_softmax(-1)[action])
        returns.append(float(reward))
    for t in reversed(range(length - 1)):
        returns[t] += settings["gamma"] * returns[t + 1]
    targets = torch.tensor(returns)
    targets = (targets - targets.mean()) / (targets.std(correction=0) + 1e-8)
    optimizer.zero_grad()
    (-torch.stack(log_probs) @ targets).backward()
    optimizer.step()


published = {"attention_width": 128, "attention_heads": HEADS, "attention_strides": [4, 2]}
settings, (seed,) = read_job(assumed=published | {"num_envs": 1, "baseline": False})
torch.manual_seed(seed)
torch.set_flush_denormal(True)  # as XLA does
gymnasium.register_envs(ale_py)
env = gymnasium.make("ALE/Seaquest-v5", frameskip=4, repeat_action_probability=0.0)
env.reset(seed=seed)
layout = torch.channels_last if variant() == "tuned" else torch.contiguous_format
agent = Agent().to(memory_format=layout)
optimizer = torch.optim.Adam(agent.parameters(), settings["learning_rate"])

length = settings["rollout_length"]
count = math.ceil(settings["total_steps"] / length)
update(settings["chunk_length"])
_, seconds = timed(lambda: [update(length) for _ in range(count)])
finish(
    ["torch", "ale-py"],
    device="cpu",
    steps_per_second=count * length / seconds,
    peak_mib=peak_mib(),
)
