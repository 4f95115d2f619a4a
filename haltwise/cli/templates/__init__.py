"""The files that `haltwise init` writes."""
