"""Validation, encoding and scaling of a table into a `Sample`, with its design and folds."""
