"""`analyze`: from a table to estimates, a decision and a summary."""
