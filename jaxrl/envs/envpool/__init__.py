"""envpool's environments, which step on the host in threads of their own."""
