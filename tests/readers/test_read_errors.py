import io

import pandas as pd
import pytest
import requests

import factorflow
from factorflow.storage.path import StoragePath
from tests.readers.file_formats import FORMAT_WRITERS

FRAME = pd.DataFrame({"user": ["ann", "bob"], "item": ["x", "y"], "rating": [4.0, 2.0]})


class FailingFile(io.BytesIO):
    """Raises `error` from the read numbered `failing_read` on."""

    def __init__(self, content, error, failing_read):
        super().__init__(content)
        self.error, self.remaining_reads = error, failing_read

    def read(self, size=-1):
        self.remaining_reads -= 1
        if self.remaining_reads < 0:
            raise self.error
        return super().read(size)


@pytest.mark.parametrize(
    "file_name",
    [file_name for file_name in FORMAT_WRITERS if file_name.startswith(("packed", "table", "book"))],
)
@pytest.mark.parametrize(
    "error",
    [requests.exceptions.ChunkedEncodingError("reset"), factorflow.ServiceUnavailableError("reset")],
    ids=["os_error", "unreachable"],
)
def test_read_failure_is_transient_at_every_read(tmp_path, monkeypatch, file_name, error):
    (path := tmp_path / "ratings").write_bytes(content := FORMAT_WRITERS[file_name](FRAME))
    for failing_read in range(1, 1000):
        file = FailingFile(content, error, failing_read)
        monkeypatch.setattr(StoragePath, "open", lambda _, file=file: file)
        try:
            ratings = factorflow.read_ratings(path)
        except factorflow.ServiceUnavailableError:
            continue
        break
    assert failing_read > 1
    assert len(ratings) == len(FRAME)
