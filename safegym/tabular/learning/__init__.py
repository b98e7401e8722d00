"""Safety from samples: TD(0) bounds with proxy sets, and models with intervals on their probabilities."""
