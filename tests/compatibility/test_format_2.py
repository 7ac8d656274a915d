import json
import shutil

import pandas as pd

import factorflow
from tests.compatibility.make_format_2_archive import ARCHIVE, compute_results


def test_load_gives_the_stored_results_of_a_format_2_model(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    assert json.loads((tmp_path / "model" / "factorflow.json").read_text())["format"] == 2
    results = compute_results(factorflow.load(tmp_path / "model"))
    for name, expected in json.loads((tmp_path / "results.json").read_text()).items():
        assert expected
        pd.testing.assert_frame_equal(pd.DataFrame(results[name]), pd.DataFrame(expected), rtol=1e-3)
