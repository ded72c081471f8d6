"""Measurements beside peers. Each file is a script; the tests reuse some of their models."""
