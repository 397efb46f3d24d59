"""From run folders to scores and their statistics."""
