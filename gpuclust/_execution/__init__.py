"""Plans whether a job runs in memory, out of core or on Dask, and runs it on partitions."""
