"""Facts about a program that planning needs, on integers rather than IR."""
