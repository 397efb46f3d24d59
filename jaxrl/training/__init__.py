"""Training in memory: from a config to a runner, the loop that drives it, and evaluation."""
