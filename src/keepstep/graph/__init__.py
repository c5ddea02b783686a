"""Object graphs: the adapter protocol, capture, matching and pending values. No I/O."""
