"""A run over time: when to save, what to keep, how to resume, and how to leave."""
