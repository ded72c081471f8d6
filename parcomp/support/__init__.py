"""Files, units and optional dependencies."""
