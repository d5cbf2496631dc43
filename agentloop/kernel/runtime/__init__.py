"""What one call of `run_node` is built from: configuration, journal, events and cancellation."""
