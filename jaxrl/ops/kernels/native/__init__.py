"""Layers for CPUs in C++, which is compiled on the machine that runs it."""
