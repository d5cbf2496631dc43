"""Model calls: streaming an attempt, accounting for it, retries, and recovery from faults."""
