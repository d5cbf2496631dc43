"""The start and the end of one call of `run_node`."""
