"""The product of a finite MDP with the monitor of a spec, and the exact values on it."""
