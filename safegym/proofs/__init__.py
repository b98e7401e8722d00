"""Bounds on the probability of success from every start, where the equations are known."""
