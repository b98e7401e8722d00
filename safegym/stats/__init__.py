"""Confidence bounds. Throughout, ``alpha`` is 1 - confidence: the probability that a bound is wrong."""
