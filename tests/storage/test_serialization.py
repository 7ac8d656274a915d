import io

import numpy as np
import pytest

from factorflow import errors
from factorflow.serialization import read_arrays, write_arrays


def test_write_arrays_stores_consecutive_npy_records(root):
    arrays = [np.array(7), np.arange(0, dtype=np.int32), np.ones((2, 3), np.float32)]
    write_arrays(file := root / "0-2.block", arrays)
    stream = io.BytesIO(file.read_bytes())
    for expected, loaded in zip(arrays, read_arrays(file), strict=True):
        np.testing.assert_array_equal(loaded, expected, strict=True)
        np.testing.assert_array_equal(np.load(stream), expected, strict=True)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("BadInput", errors.InvalidInputError),
        ("Unreachable", errors.ServiceUnavailableError),
        ("FactorflowError", errors.FactorflowError),
        ("unknown", errors.FactorflowError),
    ],
)
def test_get_error_class_resolves_a_stored_code(code, expected):
    assert errors.get_error_class(code) is expected
