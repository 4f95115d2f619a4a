"""Test agents with no real model."""

from haltwise.testing.scripted import Reply, ScriptedLLM, call

__all__ = ["Reply", "ScriptedLLM", "call"]
