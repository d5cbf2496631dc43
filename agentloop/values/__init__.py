"""Immutable values that specs, events and results are built from."""
