"""Pipeline parallelism: stages, their tasks, and the order in which those run."""
