import pandas as pd

from tests.compatibility.make_archive import record_outputs


def assert_outputs_match(model, expected_outputs):
    actual_outputs = record_outputs(model, has_ratings="predict" in expected_outputs)
    for method, rows in expected_outputs.items():
        actual = pd.DataFrame(actual_outputs[method])
        pd.testing.assert_frame_equal(actual, pd.DataFrame(rows), rtol=1e-3, atol=1e-4, obj=method)
