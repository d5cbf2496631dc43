"""Runs the real loop against a transcript, and reports where the run differs from it."""
