"""Compaction: keeping the conversation within the context window."""
