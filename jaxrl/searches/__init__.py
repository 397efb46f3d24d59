"""Searching for settings. Internal."""
