"""A certificate at each point of a grid of operating conditions."""
