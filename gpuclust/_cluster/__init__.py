"""The clustering algorithms, one package each."""
