"""The surrogate pipeline: an encoder fitted on a history, and an estimator for a trial."""
