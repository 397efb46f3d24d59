"""Parts of a learner that the algorithms share. Internal."""
