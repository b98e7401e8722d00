"""Files: atomic writes, versioned archives and tables of text."""
