"""One step of a system, learned from a log."""
