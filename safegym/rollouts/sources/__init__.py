"""Each kind of environment as a batch of episodes."""
