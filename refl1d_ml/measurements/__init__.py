"""Read and reduce data files."""
