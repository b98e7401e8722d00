"""MDPs with a confidence interval on each probability, and the worst case within those intervals."""
