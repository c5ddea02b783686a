"""The object graph: the adapter protocols, and the walks that capture or copy live objects."""
