"""Searching on a step whose equal layers are folded, and carrying the winner over to them all."""
