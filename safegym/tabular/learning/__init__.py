"""Safety from samples: TD(0) bounds with proxy sets, and learning a model with intervals on its probabilities."""
