"""Datasets: reading them, checking their episodes, and recording new ones."""
