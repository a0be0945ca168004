"""Timings and success checks. `python -m benchmarks --help` runs them."""
