"""The compiled kernels behind gpuclust. Nothing here is public."""
