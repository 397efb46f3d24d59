"""Runners give an algorithm its environments, its loop and its devices. Internal."""
