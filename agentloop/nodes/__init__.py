"""The definition of a node: its spec and tools, the input of a run, and the result."""
