import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorflow.errors import InvalidInputError
from factorflow.models.registry import list_model_names
from factorflow.pipelines.sweep.plan import group_fits, pack_batches
from factorflow.pipelines.sweep.settings import SweepSettings, format_label
from factorflow.workspace.documents import FitTask


def list_labels(**settings):
    grid = SweepSettings.from_values(**settings).build_grid()
    return [format_label(candidate.explicit_settings) for candidate in grid.list_candidates()]


def test_grid_defaults_to_the_grid_of_the_paper():
    assert list_labels() == [
        f"svd imputation={imputation} k={k}"
        for imputation in ("mean", "item", "user", "zero")
        for k in (5, 10, 14, 15, 20, 30, 40, 50, 100)
    ]
    assert SweepSettings.from_values().list_ratios() == [0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]


@pytest.mark.parametrize("k", ["2\n4\n8\n", "2\r\n4,8", "2, 4, 8", [2, 4, 8]])
def test_value_list_accepts_lines_commas_and_arrays(k):
    assert list_labels(k=k, imputation="mean") == [f"svd imputation=mean k={value}" for value in (2, 4, 8)]


def test_value_list_accepts_all_with_a_trailing_newline():
    assert list_labels(model="all\n") == list_labels(model="all")


def test_grid_compares_several_models_at_their_defaults():
    assert list_labels(model="bias, svd,em-svd") == ["bias", "svd", "em-svd"]
    assert list_labels(model="all") == list_model_names()
    assert SweepSettings.from_values(model="bias,svd").list_ratios() == [0.8]


def test_grid_axis_multiplies_only_models_that_have_the_setting():
    assert list_labels(model="bias,svd,em-svd", k=5, imputation="mean,item", iterations="2,3") == [
        "bias",
        "svd imputation=mean k=5",
        "svd imputation=item k=5",
        "em-svd iterations=2 k=5",
        "em-svd iterations=3 k=5",
    ]


def test_grid_axis_multiplies_only_rankers_that_have_the_setting():
    assert list_labels(model="bias", ranker="popular,pure-svd", ranker_k=[2, 3]) == [
        "bias ranker=popular",
        "bias ranker=pure-svd ranker_k=2",
        "bias ranker=pure-svd ranker_k=3",
    ]


def test_grid_deduplicates_equal_values():
    assert list_labels(model="em-svd", k="5,05,default,20,") == ["em-svd k=5", "em-svd k=20"]
    assert SweepSettings.from_values(train_ratio=".8,0.5,0.80").list_ratios() == [0.5, 0.8]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": ""}, "The list for k is empty"),
        ({"model": " , "}, "The list for model is empty"),
        ({"train_ratio": []}, "The list for train_ratio is empty"),
        ({"model": "em-svd", "iterations": ""}, "The list for iterations is empty"),
        ({"k": "5,five"}, "k cannot be 'five'"),
        ({"k": "0"}, "k cannot be '0'"),
        ({"model": "bias", "k": "-1"}, "k cannot be '-1'"),
        ({"train_ratio": "0.5,80"}, "train_ratio cannot be '80'"),
        ({"train_ratio": "nan"}, "train_ratio cannot be 'nan'"),
        ({"imputation": "median"}, "imputation cannot be 'median'"),
        ({"model": "svd,sdv"}, 'There is no model "sdv"'),
        ({"iterations": "2,3"}, "There is no setting iterations for svd"),
        ({"options": {"seed": "1,2"}}, "seed is a top-level setting"),
        ({"seed": -1}, "seed cannot be -1"),
        ({"choose_by": "ndcg"}, "needs a ranker"),
        ({"folds": 3, "train_ratio": "0.5"}, "Omit train_ratio"),
        ({"k": range(1, 158)}, "5,024 points, and a sweep takes at most 5,000"),
        ({"model": "em-svd", "k": range(1, 10**4), "iterations": range(1, 10**4)}, "799,840,008 points"),
    ],
)
def test_sweep_settings_reject_an_invalid_grid(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        SweepSettings.from_values(**settings)


def test_group_fits_shares_a_fit_across_k_only_for_svd():
    settings = SweepSettings.from_values(model="svd,em-svd", k="9,3", train_ratio="0.5,0.8")
    groups = group_fits(settings.build_grid().list_candidates(), settings.list_ratios())
    assert [group[0].candidate_indices for group in groups] == [[1, 0], [2], [3]]
    assert [(fit.train_ratio, fit.is_validation) for fit in groups[0]] == [
        (0.8, True),
        (0.5, False),
        (0.8, False),
    ]


@given(st.integers(1, 2500), st.integers(2, 9), st.integers(0, 30))
def test_pack_batches_keeps_every_fit_and_respects_the_airflow_map_limit(group_count, group_size, size):
    fit_count = group_count * group_size
    fits = [
        FitTask(index=index, candidate_indices=[0], train_ratio=0.8, is_validation=False)
        for index in range(fit_count)
    ]
    batches = pack_batches(
        [fits[start : start + group_size] for start in range(0, fit_count, group_size)], size
    )
    assert [fit.index for batch in batches for fit in batch] == list(range(fit_count))
    assert all(batches)
    assert len(batches) <= 1024
    assert max(map(len, batches)) <= max(size, fit_count / 500 + 1)
