import numpy as np
import pandas as pd


def test_surrogate_and_predict_commands_handle_trial_without_outcome(run_cli, tmp_path):
    rng = np.random.default_rng(0)

    def simulate_rows(n, treated):
        table = pd.DataFrame({"x": rng.normal(size=n), "group": rng.choice(["a", "b"], n)})
        early = table.x + treated * (1 + table.x) + rng.normal(0, 0.3, n)
        return table.assign(early=early, late=2 * early + rng.normal(0, 0.3, n), treated=treated)

    history, trial = simulate_rows(2000, 0), simulate_rows(400, rng.integers(2, size=400))
    history.drop(columns="treated").to_parquet(tmp_path / "history.parquet")
    trial.drop(columns="late").to_csv(tmp_path / "trial.csv", index=False)
    files, out = [tmp_path / "history.parquet", tmp_path / "trial.csv"], tmp_path / "run"
    options = ["--outcome=late", "--secondary=early", "--treatment=treated", "--covariates=x,group"]
    assert run_cli("surrogate", *files, *options, "--out", out).status == 0
    effect = pd.read_csv(out / "effects.csv").effect
    assert (effect - 2 * (1 + trial.x)).abs().mean() < 0.6
    assert run_cli("predict", out, files[1], "--out", tmp_path / "scored.csv").status == 0
    assert pd.read_csv(tmp_path / "scored.csv").effect.equals(effect)
