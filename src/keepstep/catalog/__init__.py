"""What a run folder holds: one scan, and then pure functions of its result."""
