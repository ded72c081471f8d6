"""The passes that trade time for memory: loops over parts of a step, and recomputation."""
