"""The k-cardinality tree problem."""
