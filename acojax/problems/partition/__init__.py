"""Graph partitioning: parts of about equal weight, with the least weight of edges between them."""
