"""What to do about a refuted agent: its envelope of starts, a search for its failures, and a shield."""
