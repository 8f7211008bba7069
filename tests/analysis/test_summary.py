import json

import pytest

from lite_ext import LITEDose
from lite_ext.report import schema
from tests.studies import run_quick_analysis, simulate_table


@pytest.mark.parametrize("is_dose", [False, True])
def test_summary_has_exactly_the_keys_of_its_schema(is_dose):
    table = simulate_table(300, selection=0).assign(dose=lambda x: x.arm + x.index % 4)
    table.loc[0, "y"] = 1e6
    options = {"treatment": None, "dose": "dose", "estimator": LITEDose(max_steps=20)}
    with pytest.warns(UserWarning, match="extreme outcomes"):
        summary = run_quick_analysis(table, **options if is_dose else {}).summary()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    for part, schema_type in [
        (summary, schema.Summary),
        (summary["overlap"], schema.OverlapSummary),
        (summary["heterogeneity"], schema.HeterogeneitySummary),
        (summary["policy"], schema.PolicySummary),
        (summary["concerns"][0], schema.DiagnosticSummary),
    ]:
        assert set(part) == set(
            schema_type.__annotations__ if is_dose else schema_type.__required_keys__
        )
