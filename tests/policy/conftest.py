from tests.evaluation.conftest import data, study, study_from_scores

__all__ = ["data", "study", "study_from_scores"]
