"""Measures inferloom on real networks. `python -m benchmarks --help` lists the options."""
