"""Running blocks of episodes in other processes."""
