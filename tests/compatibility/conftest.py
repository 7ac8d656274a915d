import json
import tarfile
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")


def extract_archive(directory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    """The extracted archive, for tests that only read it."""
    return extract_archive(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def expected(release_directory):
    """The outputs that the release recorded."""
    return json.loads((release_directory / "expected.json").read_text())
