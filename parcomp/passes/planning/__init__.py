"""The passes that decide how each op is split."""
