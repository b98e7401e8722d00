"""A run under way: when it stops, what it has seen, and what follows from that."""
