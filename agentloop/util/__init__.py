"""Helpers that know nothing about agents: text, JSON, validation, cancellation and the clock."""
