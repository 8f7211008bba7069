"""Propensity and outcome models, doubly robust scores, and intervals from them."""
