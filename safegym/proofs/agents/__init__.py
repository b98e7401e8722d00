"""Each kind of agent as a function that can be traced."""
