"""Gymnasium environments. Each is a ``System``, whose dynamics are written once, for a batch."""
