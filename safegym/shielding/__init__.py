"""The shield: an env wrapper that replaces actions so as to keep the probability of failure within a budget."""
