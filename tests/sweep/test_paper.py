import pandas as pd
import pytest

import factorflow
from factorflow.pipelines.sweep.run import run_sweep
from factorflow.pipelines.sweep.settings import SweepSettings


def test_sweep_reproduces_the_paper_on_movielens_1m(data, name):
    """Runs a subset of the default grid. The benchmark checks the whole grid."""
    source = data / "ml-1m" / "ratings.dat.gz"
    result = run_sweep(
        SweepSettings.from_values(source=str(source), name=name, k="20,50,100", train_ratio="0.3,0.8")
    )

    mae = pd.DataFrame(result["points"]).pivot(index=["train_ratio", "k"], columns="imputation", values="mae")
    assert result["best"]["imputation"] == "mean"
    assert set(mae.idxmin(axis="columns")) == {"mean"}
    assert mae["mean"][0.8].between(0.720, 0.734).all()
    assert (mae.loc[0.8] < mae.loc[0.3]).all(axis=None)
    train, test = factorflow.read_ratings(source).split(0.8)
    expected = factorflow.evaluate(factorflow.fit(train, "svd", k=20, ranker="none"), test)
    assert mae["mean"][0.8, 20] == pytest.approx(expected["mae"], abs=1e-3)
