"""The criteria behind `gpuclust.metrics`."""
