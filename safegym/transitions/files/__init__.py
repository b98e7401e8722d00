"""Reading and writing logs: our own, D4RL's, Minari's, SB3's replay buffers, and CSV."""
