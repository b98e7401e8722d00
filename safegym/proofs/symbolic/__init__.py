"""From a NumPy function to a graph of operations, and from that to bounds on its values over boxes."""
