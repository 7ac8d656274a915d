from functools import cached_property

import pytest

import factorflow
from factorflow.recommender.calibration import Calibration
from tests.support.frames import make_checkerboard_ratings


@pytest.fixture
def model():
    return factorflow.fit(make_checkerboard_ratings(), "bias", ranker="none")


@pytest.fixture
def calibration_calls(monkeypatch):
    """Gains an element for each call of `Calibration.fit`."""
    calls, fit = [], Calibration.fit
    monkeypatch.setattr(Calibration, "fit", lambda *arguments: calls.append(arguments) or fit(*arguments))
    return calls


def test_properties_never_calibrate(model, calibration_calls):
    for name, member in vars(type(model)).items():
        if isinstance(member, property | cached_property):
            getattr(model, name)
    assert not calibration_calls


def test_interval_and_chance_of_like_calibrate_once(model, calibration_calls):
    for _ in range(2):
        model.interval("u1", "i1")
        model.chance_of_like("u1", "i1")
    assert len(calibration_calls) == 1


def test_calibrate_returns_a_copy_whose_calibration_is_saved(model, calibration_calls, tmp_path):
    model.calibrate().save(tmp_path)
    loaded = factorflow.load(tmp_path)
    interval = loaded.interval("u1", "i1")
    assert loaded.calibrate() is loaded
    assert len(calibration_calls) == 1
    assert model.calibration is None
    assert model.interval("u1", "i1") == interval


def test_calibrate_skips_implicit_feedback():
    model = factorflow.fit(make_checkerboard_ratings()[["user", "item"]], ranker="popular")
    assert model.calibrate() is model
