"""Absorbing chains and shortest-path problems, each solved with an error bound that is checked."""
