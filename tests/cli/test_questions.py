import json

import numpy as np

from tests.cli.conftest import FIT_OPTIONS


def test_fit_supports_uptake_missing_outcomes_groups_and_second_outcome(
    run_cli, small_estimator, customers, tmp_path
):
    table = customers.assign(
        opened=np.where((customers.mail == "letter") & (customers.age < 60), "yes", "no"),
        spend=customers.spend.mask(customers.index % 5 == 0),
    )
    table.to_csv(tmp_path / "data.csv", index=False)
    command = ["fit", tmp_path / "data.csv", *FIT_OPTIONS, f"--out={tmp_path / 'run'}"]
    assert "--missing-outcomes weight" in run_cli(*command).err

    options = ["--missing-outcomes=weight", "--took=opened", "--by=city,note", "--outcome=visits"]
    result = run_cli(*command, *options)
    assert result.status == 0, result.err
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert "opened" not in summary["covariates"]
    assert [by["column"] for by in summary["by"]] == ["city", "note"]
    assert [other["outcome"] for other in summary["other_outcomes"]] == ["visits"]
    verdict, page = " ".join(result.out.split()), (tmp_path / "run" / "report.html").read_text()
    for phrase in ["effect on compliers is +", "(exclusion)", "spend is missing for", "p < 0.001"]:
        assert phrase in verdict
        assert phrase.replace("<", "&lt;") in page.replace("<b>", "")
