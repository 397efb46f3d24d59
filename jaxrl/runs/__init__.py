"""Whole runs: fitting, run folders, logs and evaluation. Internal."""
