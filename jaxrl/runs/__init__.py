"""One run on disk: the job that trains it, and loading and exporting its policy."""
