"""Tables as batches: CSV, Parquet, and the columns of a DataFrame."""
