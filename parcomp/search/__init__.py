"""Ways to choose a placement for every op."""
