"""Run folders: their records, checkpoints, logs and locks. It knows only named arrays."""
