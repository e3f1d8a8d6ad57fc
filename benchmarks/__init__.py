"""pgkit beside its peers, measured in one run. `python -m benchmarks` prints the table."""
