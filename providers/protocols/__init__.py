"""The wire protocols. Each has one module, which `connect` imports on first use."""
