import pytest

import factorflow
from tests.compatibility.conftest import extract_archive
from tests.support.frames import make_checkerboard_ratings


@pytest.fixture(scope="session")
def old_model():
    return factorflow.fit(make_checkerboard_ratings(users=30, items=20, seed=1), model="bias", ranker="none")


@pytest.fixture(scope="session")
def new_model():
    return factorflow.fit(make_checkerboard_ratings(users=40, items=20, seed=2), model="bias", ranker="none")


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    """The files that the first release wrote. Tests share them, so copy one before modifying it."""
    return extract_archive(tmp_path_factory.mktemp("release"))
