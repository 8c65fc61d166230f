"""Generated customer tables with text, booleans and missing values."""

import numpy as np
import pandas


def make_customers(row_count=120, seed=0, missing_fraction=0.06):
    """Return a data frame of three segments, and each row's segment."""
    rng = np.random.default_rng(seed)
    segments = rng.permutation(row_count) % 3
    plans = np.array(["basic", "plus", "premium"])
    frame = pandas.DataFrame(
        {
            "customer_id": rng.choice(900_000, row_count, replace=False) + 100_000,
            "name": [f"Customer {index}" for index in range(row_count)],
            "age": rng.normal(np.array([26, 45, 68])[segments], 4).round(),
            "spend": rng.lognormal(np.log([40, 420, 130])[segments], 0.2).round(2),
            "visits": rng.poisson(np.array([14, 6, 2])[segments]).astype(float),
            "plan": plans[np.where(rng.random(row_count) < 0.9, np.array([0, 2, 1])[segments], 0)],
            "region": rng.choice(["north", "south", "west"], row_count),
            "has_app": rng.random(row_count) < np.array([0.97, 0.97, 0.03])[segments],
        }
    )
    for name in ("age", "spend", "visits", "plan"):
        frame[name] = frame[name].mask(rng.random(row_count) < missing_fraction)
    return frame, segments
