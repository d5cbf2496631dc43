"""HTTP transport: authentication, connection pools and server-sent events."""
