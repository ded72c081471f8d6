"""Fuzzers for the compiler and for the readers. `python -m fuzz --help` runs them."""
