"""From run folders to figures. Internal."""
