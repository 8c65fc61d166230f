"""Benchmarks that span algorithms: the command line, Dask, resource limits and the GPU targets."""
