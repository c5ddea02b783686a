"""Working on stored checkpoints without live objects: listing, reshaping and averaging."""
