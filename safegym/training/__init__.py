"""Constrained training: the highest return with which an agent can be certified."""
