"""The two CNNs in PyTorch. Each ends in one layer with the logits and, last, the value."""

import torch
from torch import nn


class Residual(nn.Sequential):
    def __init__(self, depth: int) -> None:
        inner, outer = (nn.Conv2d(depth, depth, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), inner, nn.ReLU(inplace=True), outer)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def impala_cnn(num_actions: int) -> nn.Module:
    layers = []
    for before, depth in [(3, 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(before, depth, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [Residual(depth), Residual(depth)]
    return nn.Sequential(*layers, nn.ReLU(), *_heads(2048, 256, num_actions))


def nature_cnn(num_actions: int) -> nn.Module:
    layers = []
    for sizes in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
        layers += [nn.Conv2d(*sizes), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, *_heads(3136, 512, num_actions))


def _heads(inputs: int, width: int, num_actions: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, num_actions + 1)]
