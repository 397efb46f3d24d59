"""Records, protocols and settings that every other layer shares. Internal."""
