"""Mirroring a run's saves to a second location: choosing them, copying them, and resuming."""
