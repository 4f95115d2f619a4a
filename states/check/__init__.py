"""The checker: what a definition can do and cost, worked out from its tables before any run."""
