"""File input and output: CSV, Parquet and .npy tables, and atomic writes."""
