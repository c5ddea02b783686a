"""Objects to track that stand for state which has no object of its own."""
