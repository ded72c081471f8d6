"""The classic cost model, and its search for the forward ops' splits."""
