"""Plans that Megatron-LM or torchtitan could run: one that a user names, and the best of all."""
