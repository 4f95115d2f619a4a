"""Budgets, usage, prices and the ledger. Pure arithmetic."""
