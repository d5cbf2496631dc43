"""The click commands. They import their implementations lazily, to keep `--help` fast."""
