"""The statistical checks on a batch of new ratings."""

import pytest

import factorflow
from factorflow.pipelines.retrain.gate import NotInTrainingFilter
from factorflow.pipelines.retrain.validation import ReferenceProfile
from tests.retrain.harness import CORRUPTIONS
from tests.support.frames import make_dataset, to_rating_dict


def build_profile(rows, engine):
    training_set, _ = factorflow.read_ratings(rows).split()
    return ReferenceProfile.from_dataset(make_dataset(rows, engine), factorflow.fit(training_set))


@pytest.mark.parametrize("order", ["time", "random", "user"])
def test_reference_profile_accepts_valid_batches_and_rejects_corrupt_ones(ratings, local, order):
    rows = {
        "time": ratings,
        "random": ratings.sample(frac=1, random_state=1),
        "user": ratings.sort_values("user"),
    }[order]
    profile = build_profile(rows[:50_000], local)
    offsets = range(50_000, 97_000, 1300)
    for offset, size in zip(offsets, [3000, 1000, 200, 20] * 10, strict=False):
        assert profile.find_error(make_dataset(rows[offset : offset + size], local)) is None
    for offset in offsets[::6]:
        for corruption, corrupt in CORRUPTIONS.items():
            batch = make_dataset(corrupt(rows[offset : offset + 3000]), local)
            assert profile.find_error(batch), (corruption, offset)


def test_reference_profile_detects_corruption_within_the_rating_scale(ratings, local):
    profile, batch = build_profile(ratings[:50_000], local), ratings[50_000:53_000]
    shuffled_within_users = batch.groupby("user").rating.transform(
        lambda user_ratings: user_ratings.sample(frac=1, random_state=0).values
    )
    new_item_ids = batch.assign(item="sku-" + batch["item"].astype(str))
    for corrupt_batch, expected_message in [
        (batch.assign(rating=6 - batch.rating), "Calibration slope"),
        (batch.assign(rating=shuffled_within_users), "Calibration slope"),
        (batch.assign(rating=(batch.rating - 1).clip(lower=1)), "Mean residual"),
        (new_item_ids, "match the known items"),
        (new_item_ids.assign(user="user-" + batch.user.astype(str)), "have a known item id"),
        (batch.drop(columns="rating"), "no rating column"),
    ]:
        assert expected_message in profile.find_error(make_dataset(corrupt_batch, local))


def test_reference_profile_detects_swapped_columns_in_implicit_feedback(ratings, local):
    interactions = ratings.drop(columns="rating")
    profile, batch = build_profile(interactions[:50_000], local), interactions[50_000:53_000]
    assert profile.find_error(make_dataset(batch, local)) is None
    assert "swapped" in profile.find_error(make_dataset(CORRUPTIONS["swapped"](batch), local))


def test_not_in_training_filter_selects_exactly_the_ratings_outside_the_training_set(small_ratings, local):
    training_set, _ = factorflow.read_ratings(small_ratings[:5000]).split(0.7, seed=3)
    dataset = make_dataset(small_ratings[:8000], local)
    row_filter = NotInTrainingFilter.from_recommender(factorflow.fit(training_set, ranker="none"))
    expected = to_rating_dict(dataset).keys() - to_rating_dict(make_dataset(training_set, local)).keys()
    assert to_rating_dict(dataset.filter(row_filter)).keys() == expected
