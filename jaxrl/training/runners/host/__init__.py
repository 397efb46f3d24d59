"""The runner of environments that step outside JAX."""
