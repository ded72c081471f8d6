"""The passes that simplify a module without changing any result."""
