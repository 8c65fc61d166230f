"""Cluster sums that do not depend on the order of their terms, and the centers that they give."""
