"""Which files of a source a retrain uses, defers or quarantines."""

import os
from pathlib import Path

import pandas as pd
import pytest

from factorflow.errors import InvalidInputError
from factorflow.pipelines.maintenance import approve_file, get_status
from factorflow.pipelines.retrain.promotion import get_champion_run
from factorflow.pipelines.train import run_training
from factorflow.readers.sources import FileSource
from tests.retrain.harness import CORRUPTIONS

CSV_WITH_INVALID_LINE_3 = "user,item,rating\n1,2,3\n4,5,five\n"


def test_ingest_ignores_temporary_touched_and_empty_files(deployed_harness, small_ratings, monkeypatch):
    for file_name in (".hidden.csv", "_temporary.csv", "02.csv.tmp", "02.csv.part"):
        deployed_harness.deliver_file(file_name, small_ratings[20_000:])
    deployed_harness.deliver_file("no-rows.csv", small_ratings[:0])
    os.utime(deployed_harness.input_directory / "01.csv", (1, 1))
    result = deployed_harness.retrain()
    assert (result["verdict"], result["set_aside"]) == ("skipped", [])

    monkeypatch.setattr(FileSource, "read_batches", lambda *_: pytest.fail("A file was read again."))
    assert deployed_harness.retrain()["verdict"] == "skipped"


def test_ingest_keeps_the_source_order_when_a_new_file_sorts_first(deployed_harness, small_ratings):
    deployed_harness.deliver_file("00.csv", small_ratings[20_000:])
    assert deployed_harness.retrain()["verdict"] == "promoted"
    files = get_champion_run(deployed_harness.name, deployed_harness.champion).list_stored_files()
    assert [Path(file.name).name for file in files] == ["00.csv", "01.csv"]
    assert deployed_harness.retrain()["verdict"] == "skipped"


def test_ingest_defers_a_file_that_grows_while_it_is_read(deployed_harness, small_ratings, monkeypatch):
    path = deployed_harness.deliver_file("02.csv", small_ratings[20_000:22_000])
    read_batches = FileSource.read_batches

    def append_rows_then_read(*arguments):
        small_ratings[22_000:].to_csv(path, mode="a", header=False, index=False)
        return read_batches(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FileSource, "read_batches", append_rows_then_read)
        result = deployed_harness.retrain()
    assert (result["verdict"], result["set_aside"]) == ("skipped", [])
    assert deployed_harness.retrain()["ratings"] == len(small_ratings)


def test_ingest_uses_the_last_valid_copy_of_a_file_with_corrupt_new_rows(deployed_harness, small_ratings):
    corrupt_rows = CORRUPTIONS["shuffled"](small_ratings[20_000:22_000])
    path = deployed_harness.deliver_file("01.csv", pd.concat([small_ratings[:20_000], corrupt_rows]))
    deployed_harness.deliver_file("02.csv", small_ratings[22_000:])
    result = deployed_harness.retrain()
    assert (result["verdict"], result["set_aside"], result["ratings"]) == ("promoted", [str(path)], 22_000)

    deployed_harness.deliver_file("01.csv", small_ratings[:22_000])
    assert deployed_harness.retrain()["ratings"] == 24_000
    assert not get_status(deployed_harness.name).quarantined_files


def test_ingest_uses_a_quarantined_file_after_approval_if_it_is_readable(deployed_harness, small_ratings):
    name, new_rows = deployed_harness.name, small_ratings[20_000:]
    unreadable = deployed_harness.input_directory / "unreadable.csv"
    unreadable.write_text(CSV_WITH_INVALID_LINE_3)
    half_stars = deployed_harness.deliver_file(
        "half-stars.csv", new_rows.assign(rating=new_rows.rating.replace(1, 0.5))
    )
    reasons = deployed_harness.retrain()["set_aside_reasons"]
    assert "line 3" in reasons[str(unreadable)]
    assert "from 0.5 to 5" in reasons[str(half_stars)]

    with pytest.raises(InvalidInputError, match="is unreadable"):
        approve_file(name, unreadable.name)
    with pytest.raises(InvalidInputError, match="is not quarantined"):
        approve_file(name, "01.csv")
    approve_file(name, half_stars.name)
    assert deployed_harness.retrain()["ratings"] == len(small_ratings)
    assert [entry.file for entry in get_status(name).quarantined_files] == [str(unreadable)]


def test_ingest_reports_the_quarantine_reason_if_no_file_is_usable(harness):
    harness.input_directory.mkdir()
    (harness.input_directory / "unreadable.csv").write_text(CSV_WITH_INVALID_LINE_3)
    with pytest.raises(InvalidInputError, match=r"nothing to train on.*line 3"):
        harness.retrain()


def test_retrain_inherits_the_files_and_settings_of_a_training_run(harness, small_ratings):
    harness.deliver_file("01.csv", small_ratings[:20_000])
    settings, _ = harness.resolve_settings(k=7)
    run_training(settings)
    assert harness.retrain()["verdict"] == "skipped"
    harness.deliver_file("02.csv", small_ratings[20_000:])
    assert harness.retrain()["verdict"] == "promoted"
    assert harness.load_model().settings["k"] == 7
