"""The estimators: `LITE`, `LITEDose` and the surrogate pipeline."""
