"""The manager and its run: when to save, what to keep, how to resume, and how to exit."""
