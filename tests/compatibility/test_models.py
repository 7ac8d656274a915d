"""Models, id hashes and splits of the release give the same results today."""

import json
import shutil

import pyarrow as pa
import pytest

import factorflow
from factorflow.data.vocabulary import hash_ids
from tests.compatibility.make_archive import MODELS, record_split
from tests.compatibility.outputs import assert_outputs_match

MODEL_NAMES = [*MODELS, "em-svd-folded-in", "bayes-svd-folded-in", "bayes-svd-continuous", "purchases"]


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_load_reproduces_recorded_outputs(release_directory, expected, model_name):
    model = factorflow.load(release_directory / "models" / model_name)
    assert_outputs_match(model, expected["models"][model_name])


def read_manifest_without_file_names(directory):
    def drop_file_name(node):
        return {key: None if key in ("array", "arrow") else value for key, value in node.items()}

    manifest = json.loads((directory / "factorflow.json").read_text(), object_hook=drop_file_name)
    return manifest["format"], manifest["value"]


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_save_writes_the_kinds_and_keys_of_the_release(release_directory, tmp_path, model_name):
    """A registered version bundles the release's reader, and `forget` saves its model again."""
    original = release_directory / "models" / model_name
    factorflow.load(original).save(tmp_path / "copy")
    assert read_manifest_without_file_names(tmp_path / "copy") == read_manifest_without_file_names(original)


def test_load_rejects_a_later_format(release_directory, tmp_path):
    manifest = shutil.copytree(release_directory / "models" / "bias", tmp_path / "model") / "factorflow.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        factorflow.load(manifest.parent)


def test_id_hash_is_pinned():
    ids = pa.array(["", "7", "007", "u42", "Zoë"], pa.large_string())
    assert hash_ids(ids).tolist() == [
        0xF52A15E9A9B5E89B,
        0x7AEDDDB772826587,
        0x131BB580AF1D2C2F,
        0xE7F2759525176925,
        0xFB901A3B67663E5E,
    ]


def test_split_is_pinned(expected):
    assert record_split() == expected["split"]
