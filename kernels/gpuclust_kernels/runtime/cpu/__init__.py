"""The CPU target: the Numba compiler, SIMD vector types and the thread pool."""
