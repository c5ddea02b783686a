"""Long runs of real faults. Start them with `make torture`. The first wrong result raises."""
