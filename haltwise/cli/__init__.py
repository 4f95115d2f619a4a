"""The `haltwise` command."""

from haltwise.cli.app import main

__all__ = ["main"]
