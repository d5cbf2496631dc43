"""The state of a run: a fold over its journal. Only an entry changes it."""
