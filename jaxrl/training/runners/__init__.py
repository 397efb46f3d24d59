"""Runners play environments, and give an algorithm what it learns from."""
