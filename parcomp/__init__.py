"""An auto-parallel compiler for neural networks."""
