"""Agents, graphs and swarms in YAML or JSON files."""
