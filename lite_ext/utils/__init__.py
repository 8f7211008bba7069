"""Array helpers, atomic writes, threading and hyperparameter validation."""
