"""`shell_tool`: run shell commands. It is not a sandbox."""
