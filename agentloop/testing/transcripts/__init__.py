"""Transcripts: their steps and file format, recording, export and replay."""
