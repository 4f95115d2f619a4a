"""The stores that keep threads in memory, SQLite and PostgreSQL."""
