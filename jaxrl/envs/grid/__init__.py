"""Fully observed MiniGrid mazes: our own in JAX, and Farama's originals on the host."""
