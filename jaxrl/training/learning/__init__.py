"""The parts that algorithms are built from, which `jaxrl.extend` makes public."""
