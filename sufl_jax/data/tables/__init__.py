"""Read CSV files and DataFrames, and classify their columns."""
