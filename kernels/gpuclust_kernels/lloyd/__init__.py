"""Lloyd's iterations on the CPU for Euclidean rows, with a bound for each row."""
