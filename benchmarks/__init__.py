"""Races jaxseq against its peers. `python -m benchmarks --help` says how."""
