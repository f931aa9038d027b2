"""Several devices as one grid, in one process or over MPI ranks."""
