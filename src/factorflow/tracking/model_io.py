"""Logs a saved recommender as an MLflow model, and loads a recommender from one."""

import re
import shutil
import tempfile
from importlib.metadata import requires, version
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput
from mlflow.exceptions import MlflowException

from factorflow import paths
from factorflow.errors import InvalidInputError
from factorflow.recommender.recommender import Recommender
from factorflow.tracking.client import open_artifact_repository, open_client
from factorflow.tracking.pyfunc import ARTIFACT_NAME, build_input_example, build_signature


def log_model(run_id: str, directory: Path) -> LoggedModel:
    """Logs the recommender saved in `directory`, after checking that the MLflow model loads and predicts."""
    recommender = Recommender.load(directory)
    example = build_input_example(recommender)
    with open_client() as client, tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_directory:
        package_directory = Path(temporary_directory, "factorflow")
        shutil.copytree(
            Path(paths.__file__).parent, package_directory, ignore=shutil.ignore_patterns("__pycache__")
        )
        experiment_id = client.get_run(run_id).info.experiment_id
        logged_model = client.create_logged_model(experiment_id, "model", source_run_id=run_id)
        staging_directory = Path(temporary_directory, "model")
        mlflow.pyfunc.save_model(
            staging_directory,
            python_model=str(paths.get_shipped_directory("mlflow") / "model.py"),
            artifacts={ARTIFACT_NAME: str(directory)},
            code_paths=[str(package_directory)],
            signature=build_signature(recommender),
            input_example=example,
            pip_requirements=_list_pinned_requirements(),
            mlflow_model=mlflow.models.Model(run_id=run_id, model_id=logged_model.model_id),
        )
        mlflow.pyfunc.load_model(str(staging_directory)).predict(example)
        client.log_model_artifacts(logged_model.model_id, str(staging_directory))
        client.finalize_logged_model(logged_model.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(logged_model.model_id, 0)])
    return logged_model


def _list_pinned_requirements() -> list[str]:
    """Returns factorflow's dependencies at their installed versions. The model bundles factorflow itself."""
    requirements = [line for line in requires("factorflow") or [] if "extra ==" not in line]
    names = [re.split(r"[^\w.-]", line)[0] for line in requirements]
    return [f"{name}=={version(name)}" for name in names]


def load_model(uri: str) -> Recommender:
    """Loads the recommender at `uri`: `models:/NAME/VERSION`, `models:/NAME@ALIAS` or another MLflow URI."""
    try:
        with (
            open_client() as client,
            tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_directory,
        ):
            repository = open_artifact_repository(_resolve_artifact_uri(client, uri))
            uri_parts = urlsplit(getattr(repository, "repo", repository).artifact_uri)
            if uri_parts.scheme in ("", "file"):  # local files are memory-mapped, which avoids a copy
                return load_model_directory(Path(url2pathname(uri_parts.path)))
            return load_model_directory(Path(repository.download_artifacts("", temporary_directory)))
    except MlflowException as error:
        raise InvalidInputError(f"{uri} could not be loaded: {error.message}") from None


def _resolve_artifact_uri(client: MlflowClient, uri: str) -> str:
    # MLflow's resolver would use its global tracking URI, not that of `client`.
    if not (match := re.fullmatch(r"models:/([^/@]+)(?:/(\d+)|@(.+))", uri)):
        return uri
    name, version_number, alias = match.groups()
    version_number = version_number or client.get_model_version_by_alias(name, alias).version
    return client.get_model_version_download_uri(name, version_number)


def load_model_directory(directory: Path, *, memory_map: bool = True) -> Recommender:
    """Loads the recommender from a local `directory` that has an MLmodel file."""
    flavor = mlflow.models.Model.load(str(directory)).flavors["python_function"]
    return Recommender.load(directory / flavor["artifacts"][ARTIFACT_NAME]["path"], memory_map=memory_map)
