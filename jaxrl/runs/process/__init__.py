"""The process around a run: its signals, its peers, its CPU and its compilation cache."""
