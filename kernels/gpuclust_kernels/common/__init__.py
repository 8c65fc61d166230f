"""General parallel primitives: gather, sort and union-find."""
