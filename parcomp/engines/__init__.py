"""What runs a lowered program: the simulator, XLA and torch.distributed."""
