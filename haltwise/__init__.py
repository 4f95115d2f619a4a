"""LLM agents as explicit finite-state machines."""
