"""Distance matrices, and the low-precision filter that the other searches share."""
