"""From one learned step to the probability of success over many."""
