"""Files: atomic writes, versioned archives, pickles read as data, and CSV and Parquet tables."""
