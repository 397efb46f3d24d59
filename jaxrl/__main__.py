"""`python -m jaxrl`."""

from jaxrl.cli import run

run()
