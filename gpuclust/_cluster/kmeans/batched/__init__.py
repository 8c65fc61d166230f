"""Many k-means problems of one shape, solved together."""
