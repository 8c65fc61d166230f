"""A strict fake CuPy, built on NumPy. Code that runs on it should run on CuPy, but not the reverse."""
