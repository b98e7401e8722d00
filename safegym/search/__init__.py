"""Rare failures: subset simulation over the random numbers of an episode, to measure them or to find examples."""
