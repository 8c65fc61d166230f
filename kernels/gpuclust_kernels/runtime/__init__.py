"""What kernels need in order to compile and run: registry, primitives and disk cache."""
