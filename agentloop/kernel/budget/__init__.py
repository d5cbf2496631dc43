"""Budgets: every model call and tool call is reserved before it starts, and settled after."""
