"""The recursion for both bounds, on a grid of cells for each step."""
