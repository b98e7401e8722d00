"""From a model to the Markov chains, shortest-path problems and linear programs that answer a question about it."""
