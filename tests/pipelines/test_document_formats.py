"""The typed documents against the files that real runs write."""

import json
from pathlib import Path

import pytest

from factorflow import InvalidInputError
from factorflow.pipelines.retrain.publishing import claim_announcement, configure_batch_output
from factorflow.pipelines.retrain.run import resolve_retrain_settings, run_retrain
from factorflow.pipelines.sweep.run import run_sweep
from factorflow.pipelines.sweep.settings import SweepSettings
from factorflow.pipelines.user_deletion import delete_user
from factorflow.recommender.recommender import Recommender
from factorflow.storage.path import StoragePath
from factorflow.workspace.documents import Document
from factorflow.workspace.run_directory import SOURCE_ROLES, list_runs
from factorflow.workspace.store import RecommenderDirectory
from tests.compatibility.conftest import extract_archive
from tests.support.frames import make_checkerboard_ratings


def find_documents(recommender):
    """Returns every existing typed document of `recommender` by path. Fails if a JSON file has none."""
    runs = list_runs(recommender)
    documents = [
        getattr(owner, attribute)
        for owner in (recommender, *runs, *recommender.list_file_directories())
        for attribute, member in vars(type(owner)).items()
        if isinstance(member, property) and "Document" in str(member.fget.__annotations__.get("return"))
    ]
    for run in runs:
        documents += [getter(role) for getter in (run.get_listing, run.get_snapshot) for role in SOURCE_ROLES]
        documents += map(run.get_step_seconds, run.read_seconds_by_step())
        if plan := run.sweep_plan.read_optional():
            documents += [run.get_trial_outcomes(fit.index) for fit in plan.fits]
    by_path = {Path(document.path.path): document for document in documents if document.exists()}
    files = {path for path in Path(str(recommender)).rglob("*.json") if path.name != "factorflow.json"}
    assert by_path.keys() == files
    return by_path


def assert_rejects_unknown_format(path, read):
    content = path.read_bytes()
    read()
    document = json.loads(content)
    path.write_text(json.dumps((document if isinstance(document, dict) else {}) | {"format": 99}))
    with pytest.raises(InvalidInputError, match="format"):
        read()
    path.write_bytes(content)


def test_document_rejects_unknown_format_in_every_stored_file(tmp_path, name, monkeypatch):
    monkeypatch.setenv("FACTORFLOW_CONFIG", str(tmp_path / "factorflow.toml"))
    ratings = make_checkerboard_ratings().sample(frac=1, random_state=0)
    ratings.assign(timestamp=range(1_600_000_000, 1_600_000_000 + len(ratings))).to_csv(
        source := tmp_path / f"{name}.csv", index=False
    )
    settings = {"source": str(source), "model": "bias", "ranker": "popular", "split": "time"}
    run_sweep(SweepSettings.from_values(**settings, register_winner=True))
    configure_batch_output(recommender := RecommenderDirectory.from_name(name), str(tmp_path / "lists"), 3)
    run_retrain(*resolve_retrain_settings(settings | {"seed": 1}))
    delete_user(name, "u1")
    claim_announcement(run := list_runs(recommender)[0])

    documents = find_documents(recommender)
    expected_names = {"announced.json", "ledger.json", "plan.json", "split.json", "winner.json"}
    assert {path.name for path in documents} >= expected_names
    for path, document in documents.items():
        assert_rejects_unknown_format(path, document.read)
    model_path = run.production_model_path
    assert_rejects_unknown_format(
        Path(model_path.path, "factorflow.json"), lambda: Recommender.load(model_path)
    )


def test_document_round_trip_preserves_format_1(tmp_path):
    store = extract_archive(tmp_path / "shop") / ".factorflow" / "store"
    # The keys that were added after the archive was written, with the values that mean "not recorded".
    added_keys = {
        "settings.json": {"redactions": None},
        "mlflow.json": {"experiment_id": None, "tracking_uri": "", "home": None},
    }
    for path, document in find_documents(RecommenderDirectory(StoragePath.parse(store / "films"))).items():
        expected = json.loads(path.read_bytes())
        document.write(document.read())
        if path.name in added_keys:
            expected |= added_keys[path.name]
        assert json.dumps(json.loads(path.read_bytes()), sort_keys=True) == json.dumps(
            expected, sort_keys=True
        )


@pytest.mark.parametrize("content", ['{"format": 1}', '{"format": 1, "files": {"a": "secret"}}', "[]"])
def test_document_reports_damaged_file_without_quoting_it(tmp_path, content):
    (path := tmp_path / "document.json").write_text(content)
    with pytest.raises(InvalidInputError, match=r"document\.json has a missing or invalid key") as caught:
        Document(StoragePath.parse(path), dict[str, int], envelope_key="files").read()
    assert "secret" not in str(caught.value)
