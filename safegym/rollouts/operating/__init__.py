"""Operating conditions: parameters that are drawn anew for each episode, noisy sensors, noisy and late actions."""
