import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

from infra.make_secrets import write_secrets
from tests.platform.compose import ROOT, load_compose_services, run_compose_config

DOCKERFILE = (ROOT / "infra" / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    return load_compose_services(tmp_path_factory.mktemp("compose"))


def test_compose_references_only_existing_paths(services):
    builds = [service["build"] for service in services.values() if "build" in service]
    mounts = [volume for service in services.values() for volume in service.get("volumes", [])]
    referenced_paths = {Path(build["context"], build["dockerfile"]) for build in builds}
    referenced_paths |= {Path(mount["source"]) for mount in mounts if mount["type"] == "bind"}
    referenced_paths |= {
        ROOT / source for source in re.findall(r"^COPY --\S+ (\S+)", DOCKERFILE, re.MULTILINE)
    }
    assert {
        ROOT / "infra" / "Dockerfile",
        ROOT / "infra" / "databases.sql",
        ROOT / "dags",
    } <= referenced_paths
    assert [path for path in referenced_paths if not path.exists()] == []


def test_dockerignore_includes_exactly_the_wheels_inputs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    shipped = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    included_paths = re.findall(
        r"^!(.+)", (ROOT / "infra" / "Dockerfile.dockerignore").read_text(), re.MULTILINE
    )
    assert set(included_paths) == {
        *shipped,
        "src",
        "pyproject.toml",
        "constraints.txt",
        project["project"]["readme"],
    }
    extras = re.search(r"'\.\[(.+)\]'", DOCKERFILE)[1].split(",")
    assert set(extras) <= project["project"]["optional-dependencies"].keys()


def test_images_are_pinned_and_workers_use_the_drivers_image(services):
    images = {service["image"] for service in services.values() if "image" in service}
    assert all(re.fullmatch(r"(postgres|apache/hadoop):\d+(\.\d+)+", image) for image in images)
    python = (ROOT / ".python-version").read_text().strip()
    assert f"FROM apache/airflow:slim-{version('apache-airflow')}-python{python}\n" in DOCKERFILE
    assert services["spark-worker"]["build"] == services["airflow-scheduler"]["build"]


def test_ports_are_published_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }


def test_long_running_services_have_a_health_check(services):
    unchecked = {name for name, service in services.items() if "healthcheck" not in service}
    assert unchecked == {"airflow-migrate", "published-permissions"}


def test_mlflow_requires_the_login_that_its_clients_have(services):
    assert "--app-name basic-auth" in services["mlflow"]["command"][-1]
    password = services["mlflow"]["environment"]["MLFLOW_AUTH_ADMIN_PASSWORD"]
    environments = [service.get("environment", {}) for service in services.values()]
    clients = [environment for environment in environments if "MLFLOW_TRACKING_URI" in environment]
    assert {client["MLFLOW_TRACKING_PASSWORD"] for client in clients} == {password}
    assert password not in str([service.get("command") for service in services.values()])


@pytest.mark.parametrize("service", ["airflow-scheduler", "spark-worker"])
def test_documented_batch_output_directory_is_writable(services, service):
    [mount] = [mount for mount in services[service]["volumes"] if mount["target"] == "/data/published"]
    assert not mount.get("read_only")
    assert Path(mount["source"]) == ROOT / "infra" / "data" / "published"
    assert "published-permissions" in services[service]["depends_on"]


def test_make_secrets_upgrades_an_env_file_without_mlflows_login(tmp_path):
    write_secrets(file := tmp_path / ".env")
    released_lines = [line for line in file.read_text().splitlines() if not line.startswith("MLFLOW_")]
    file.write_text("\n".join(released_lines))
    assert "infra/make_secrets.py" in run_compose_config(file).stderr
    write_secrets(file)
    assert run_compose_config(file).returncode == 0
    assert set(released_lines) < set(file.read_text().splitlines())


def test_compose_rejects_an_env_file_without_secrets(tmp_path):
    (tmp_path / ".env").touch()
    process = run_compose_config(tmp_path / ".env")
    assert process.returncode != 0
    assert "infra/make_secrets.py" in process.stderr


def test_secrets_are_random_private_and_preserved(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text("SERVE_NAME=shop")
    write_secrets(first)
    write_secrets(second)
    content = first.read_text()
    write_secrets(first)
    assert first.read_text() == content
    assert content.startswith("SERVE_NAME=shop\n")
    assert not set(content.split()) & set(second.read_text().split())
    assert first.stat().st_mode & 0o077 == 0
