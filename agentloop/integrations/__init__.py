"""Integrations with other systems. Each module needs its own extra, so none is imported here."""
