"""Layouts, rules and reshards as plain tuples. Nothing here knows xDSL."""
