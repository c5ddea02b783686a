"""Live objects beside a saved graph: pairing them by path, and carrying out the plan."""
