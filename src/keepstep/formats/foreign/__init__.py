"""The formats of other tools, with a module or a package for each, and what they share."""
