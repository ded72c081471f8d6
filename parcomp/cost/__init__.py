"""What a plan costs: the classic model and the time model."""
