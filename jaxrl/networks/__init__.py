"""Flax modules. Subclass `Network` to write a recurrent agent of your own."""

from jaxrl.networks.interface import Inputs, Network, Outputs
from jaxrl.networks.torsos import MLP, MinAtarCNN

__all__ = ["MLP", "Inputs", "MinAtarCNN", "Network", "Outputs"]
