"""Working on stored checkpoints without live objects: converting, averaging and copying."""
