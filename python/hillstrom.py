"""Which e-mail should each customer get? Fit, save, score and evaluate, on Hillstrom's raw CSV.

python python/hillstrom.py hillstrom.csv results
"""

import argparse
from pathlib import Path

import pandas as pd

import lite_ext

# The file also holds `conversion` and `spend`. They are post-treatment, so they are excluded.
COVARIATES = [
    "recency",
    "history_segment",
    "history",
    "mens",
    "womens",
    "zip_code",
    "newbie",
    "channel",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()

    # The file is in random order, so its halves stand in for two months' trials.
    table = pd.read_csv(options.data).reset_index(names="customer")
    this_month, next_month = table[:32_000], table[32_000:]
    analysis = lite_ext.analyze(
        this_month,
        outcome="visit",
        treatment="segment",
        covariates=COVARIATES,
        control="No E-Mail",
        propensity=1 / 3,
        cost=0.02,  # assumed cost of an e-mail, in units of one visit
        budget=200,  # enough for 10,000 e-mails
        row_id="customer",
        by="womens",
    )
    print(analysis.verdict())
    analysis.save(options.output_directory)

    policy = lite_ext.load_policy(options.output_directory)
    arms = pd.Series(policy.recommend(next_month[["customer", *COVARIATES]]))
    print(f"\nNext month\n{arms.value_counts().to_string()}")
    print(policy.evaluate(next_month, propensity=1 / 3))


if __name__ == "__main__":
    main()
