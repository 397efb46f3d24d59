"""Gymnasium's environments, which step on the host."""
