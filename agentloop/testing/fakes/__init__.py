"""Test doubles: a scripted provider, a tool, a context strategy and a clock."""
