"""A policy as a file that runs without jaxrl: JAX's programs, or an ONNX graph."""
