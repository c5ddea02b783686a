"""Finding state that changes while a run trains, and that no checkpoint holds."""
