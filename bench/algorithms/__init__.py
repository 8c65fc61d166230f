"""One module for each algorithm: its cases, its memory scaling, and baselines that the wheel omits."""
