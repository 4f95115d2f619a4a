"""The `LLM` contract, its items and the adapters: the only code that talks to a model."""
