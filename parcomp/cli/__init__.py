"""The `parcomp` and `parcomp-opt` commands."""
