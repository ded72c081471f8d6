"""The passes that turn a model into its training step."""
