"""Inspects the user's agent and environment: what state they hold, whether it has changed, and how to restore it.

The confidence bounds assume independent episodes. State that survives from one episode to the next breaks that
assumption, and ``rollouts.checks`` uses this package to find it.
"""
