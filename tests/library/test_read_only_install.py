import shutil
import sys

import pytest

from tests.conftest import ROOT
from tests.support.command import run_cli

SCRIPT = """import pyarrow as pa
from factorflow.data.vocabulary import hash_ids
from factorflow.linalg import hashing
keys = hash_ids(pa.array(["a"], pa.large_string()))
print(hashing.__file__, len(keys), len(hashing.hash_strings.stats.cache_hits))"""


@pytest.mark.parametrize(("cache", "hits"), [("cache", "1"), ("factorflow/__pycache__/cache", "0")])
def test_kernel_uses_the_user_cache_directory_or_else_recompiles(tmp_path, cache, hits):
    package = tmp_path / "factorflow"
    shutil.copytree(ROOT / "src" / "factorflow", package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()  # not even root can create this directory now
    environment = {"PYTHONPATH": tmp_path, "XDG_CACHE_HOME": tmp_path / cache, "HOME": tmp_path / cache}
    outputs = [run_cli("-c", SCRIPT, program=sys.executable, **environment).stdout.split() for _ in range(2)]
    assert outputs == [[str(package / "linalg" / "hashing.py"), "1", hit_count] for hit_count in ("0", hits)]
