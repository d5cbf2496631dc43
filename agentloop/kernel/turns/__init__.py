"""Turns: requesting the next reply, and the wrap-up when a limit allows no further turn."""
