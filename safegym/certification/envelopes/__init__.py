"""The envelope: a region of starts within which a refuted agent is still certified."""
