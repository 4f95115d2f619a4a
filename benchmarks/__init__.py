"""haltwise against its peers and a bare loop. Run `python -m benchmarks --help` in a checkout."""
