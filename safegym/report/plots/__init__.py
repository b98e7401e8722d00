"""What is drawn of a result, each on a matplotlib axis."""
