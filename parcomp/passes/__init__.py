"""The passes. They talk only through printable IR, so each runs alone."""
