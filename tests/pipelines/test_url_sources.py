"""Sources whose URLs have a login or a query string, neither of which is ever stored."""

import pandas as pd
import pytest

import factorflow
from factorflow import InvalidInputError
from factorflow.pipelines.retrain.run import resolve_retrain_settings, run_retrain
from factorflow.pipelines.sweep.run import run_sweep
from factorflow.pipelines.sweep.settings import SweepSettings
from factorflow.pipelines.train import run_training
from factorflow.tracking.client import open_client
from factorflow.workspace.run_directory import list_runs
from factorflow.workspace.settings import TrainSettings
from factorflow.workspace.store import RecommenderDirectory
from tests.pipelines.conftest import write_older_settings
from tests.support.frames import make_checkerboard_ratings

FAST_SETTINGS = {"model": "bias", "ranker": "none"}


def build_items(language):
    ids = make_checkerboard_ratings()["item"].unique()
    return pd.DataFrame({"item": ids, "title": [f"{language} {item}" for item in ids], "tags": "a|b"})


def load_title_prefixes(result):
    return {title.split()[0] for title in factorflow.load(result["model_uri"]).titles.to_pylist()}


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_feature_urls_keep_login_and_query_string_without_storing_them(export_server, name, command):
    users = pd.DataFrame({"user": make_checkerboard_ratings()["user"].unique(), "country": "fr"})
    export_server.frames = {
        "/ratings?key=s3cret": make_checkerboard_ratings(),
        "/items?key=s3cret": build_items("fr"),
        "/items": build_items("en"),
        "/users?key=s3cret": users,
    }
    root = export_server.url.replace("://", "://ann:s3cret@")
    urls = {"source": "ratings", "items": "items", "users": "users"}
    settings = {setting: f"{root}/{path}?key=s3cret" for setting, path in urls.items()} | {"name": name}

    if command == "train":
        result = run_training(TrainSettings.from_values(**settings, **FAST_SETTINGS, folds=2))
    else:
        grid = {"model": "bias", "ranker": "popular"}
        result = run_sweep(SweepSettings.from_values(**settings, **grid, register_winner=True))

    assert load_title_prefixes(result) == {"fr"}
    assert all(path.endswith("?key=s3cret") and login for path, login in export_server.requests)
    assert not [
        file
        for file in RecommenderDirectory.from_name(name).path.list_files()
        if b"s3cret" in file.location.read_bytes()
    ]
    with open_client() as client:
        assert "s3cret" not in str(client.get_run(result["run_id"]).to_dictionary())


def test_retrain_requires_each_redacted_url(export_server, name):
    export_server.frames = {"/export?shop=de": make_checkerboard_ratings()}
    export_server.frames |= {f"/items?lang={language}": build_items(language) for language in ("fr", "it")}
    source, items = f"{export_server.url}/export?shop=de", f"{export_server.url}/items?lang="
    run_training(TrainSettings.from_values(source=source, items=f"{items}fr", name=name, **FAST_SETTINGS))

    with pytest.raises(InvalidInputError, match=r"The source of .* Give the whole URL"):
        resolve_retrain_settings({"name": name})
    with pytest.raises(InvalidInputError, match=r"The items of .* Give the whole URL"):
        resolve_retrain_settings({"name": name, "source": source})
    provided = {"name": name, "source": source}
    assert run_retrain(*resolve_retrain_settings(provided | {"items": f"{items}fr"}))["verdict"] == "skipped"
    assert load_title_prefixes(
        run_retrain(*resolve_retrain_settings(provided | {"items": f"{items}it"}))
    ) == {"it"}


def test_retrain_of_run_without_recorded_redactions_consults_download_cache(export_server, name):
    for suffix, path in (("bare", "/export"), ("query", "/export?shop=de")):
        export_server.frames[path] = make_checkerboard_ratings()
        run_training(
            TrainSettings.from_values(
                source=export_server.url + path, name=f"{name}-{suffix}", **FAST_SETTINGS
            )
        )
        (run,) = list_runs(RecommenderDirectory.from_name(f"{name}-{suffix}"))
        write_older_settings(run)

    assert resolve_retrain_settings({"name": f"{name}-bare"})[0].source == f"{export_server.url}/export"
    with pytest.raises(InvalidInputError, match="may have had a login or query string"):
        resolve_retrain_settings({"name": f"{name}-query"})


def test_default_name_is_not_shared_by_urls_with_different_query_strings(export_server, name):
    export_server.frames = {
        f"/{name}{query}": make_checkerboard_ratings() for query in ("?shop=de", "?shop=fr", "")
    }
    url = f"{export_server.url}/{name}"
    run_training(TrainSettings.from_values(source=f"{url}?shop=de", **FAST_SETTINGS))
    for other_url in (f"{url}?shop=fr", url):
        with pytest.raises(InvalidInputError, match="different query string"):
            run_training(TrainSettings.from_values(source=other_url, **FAST_SETTINGS))
    assert run_retrain(*resolve_retrain_settings({"source": f"{url}?shop=de"}))["verdict"] == "skipped"


def test_quarantined_url_does_not_fall_back_to_data_of_another_query_string(export_server, name):
    export_server.frames = {
        "/export?shop=de": make_checkerboard_ratings(),
        "/export?shop=fr": make_checkerboard_ratings().assign(rating="five"),
    }
    url = f"{export_server.url}/export?shop="
    run_training(TrainSettings.from_values(source=f"{url}de", name=name, **FAST_SETTINGS))
    with pytest.raises(InvalidInputError, match="nothing to train on"):
        run_retrain(*resolve_retrain_settings({"name": name, "source": f"{url}fr", "seed": 1}))
