"""The process around a run: its signals, its peers and its CPU."""
