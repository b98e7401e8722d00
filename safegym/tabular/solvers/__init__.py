"""From a model to the chains, games and programs that answer a question about it."""
