"""Flax modules. Subclass `Network` to write a recurrent agent of your own."""

from jaxrl.networks.interface import Inputs, Network, Outputs
from jaxrl.networks.layers import Conv
from jaxrl.networks.mazes import MazeTeacher
from jaxrl.networks.torsos import MLP, ImpalaCNN, MinAtarCNN, NatureCNN, RenormedMLP
from jaxrl.networks.values import QHead

__all__ = [
    "MLP", "MinAtarCNN", "NatureCNN", "ImpalaCNN", "RenormedMLP", "Conv", "QHead", "MazeTeacher",
    "Network", "Inputs", "Outputs",
]  # fmt: skip
