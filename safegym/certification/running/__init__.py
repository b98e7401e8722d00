"""A run under way: its stopping rule, the tally of its episodes, its record and its checkpoint."""
