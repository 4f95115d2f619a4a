"""Definitions, the tables that they compile to, the checker and diagrams. No I/O."""
