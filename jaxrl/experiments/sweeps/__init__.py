"""Training many runs from one config. Internal."""
