"""Adapts each kind of environment to ``Batch``, the interface of the episode loop. ``open_env`` chooses the adapter."""
