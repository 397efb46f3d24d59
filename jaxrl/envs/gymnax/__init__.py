"""gymnax's environments, which are compiled."""
