"""The search for each row's nearest center."""
