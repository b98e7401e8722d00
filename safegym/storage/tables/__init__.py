"""Tables as people, spreadsheets and data frames save them: CSV, gzipped CSV and Parquet."""
