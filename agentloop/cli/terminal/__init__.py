"""Output to a terminal or a pipe, and the interactive approval prompt."""
