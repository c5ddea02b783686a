"""How keepstep sees objects: the adapter protocol, and walks that capture or copy them."""
