"""The run report: one HTML page about a stored thread, which needs no network."""

from haltwise.report.page import render

__all__ = ["render"]
