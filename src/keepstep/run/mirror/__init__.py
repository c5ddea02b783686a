"""A second place for some of a run's saves: what to copy, copying it, and resuming from both."""
