import os
import shutil
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from factorflow import paths
from factorflow.engine.local import LocalEngine
from factorflow.storage.path import StoragePath
from tests.support.datasets import DATA_DIRECTORY
from tests.support.online import database_url, postgresql_database, sqlite_database  # noqa: F401
from tests.support.prerequisites import skip_or_fail

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
CLEARED_VARIABLES = (
    "PYTHONDONTWRITEBYTECODE",  # with it, each process of a new installation compiles Airflow again
    "MLFLOW_TRACKING_URI",
    "FACTORFLOW_STORE",
    "FACTORFLOW_DATABASE_URL",
    "FACTORFLOW_SERVE_TOKEN",
    "FACTORFLOW_WEBHDFS_URL",
    "AIRFLOW_CONN_WEBHDFS_DEFAULT",
    "AIRFLOW_CONN_AWS_DEFAULT",
    "MLFLOW_S3_ENDPOINT_URL",
    *(name for name in os.environ if name.startswith("AWS_")),
)
# With these an S3 client has no login but a test's, so it cannot contact AWS or a metadata service.
AWS_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """One home for the whole session, since creating its databases is slow. `name` isolates tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACTORFLOW_HOME", str(tmp_path_factory.mktemp("home")))
        for variable in CLEARED_VARIABLES:
            patch.delenv(variable, raising=False)
        for variable, value in AWS_VARIABLES.items():
            patch.setenv(variable, value)
        yield paths.get_home()


@pytest.fixture
def name():
    """A recommender's name that no other test uses."""
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def data():
    """The directory of the real data sets."""
    if not DATA_DIRECTORY.is_dir():
        skip_or_fail(f"There are no real ratings in {DATA_DIRECTORY}. Set FACTORFLOW_TEST_DATA.")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def local():
    return LocalEngine(threads=2)


@pytest.fixture(scope="session")
def spark():
    from factorflow.engine.spark import SparkEngine

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), os.pathsep)  # executors import the tests' own functions
        engine = SparkEngine()
    yield engine
    engine.context.stop()


@pytest.fixture(params=["local", "spark"])
def engine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def hadoop():
    if not shutil.which("apt-get"):
        skip_or_fail("The test HDFS takes five jars from Debian's packages, and there is no apt-get here.")


@pytest.fixture(scope="session")
def hdfs_server(hadoop, tmp_path_factory):
    from infra.local_hdfs import Hdfs

    server = Hdfs(tmp_path_factory.mktemp("hdfs"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def hdfs(hdfs_server, monkeypatch):
    """An empty directory in a real HDFS, which this process and its children can reach."""
    monkeypatch.setenv("FACTORFLOW_WEBHDFS_URL", hdfs_server.webhdfs_url)
    return StoragePath.parse(f"{hdfs_server.url}/{uuid.uuid4().hex}")


@pytest.fixture(scope="session")
def postgresql_server(tmp_path_factory):
    from infra.local_servers import run_postgresql

    with run_postgresql(tmp_path_factory.mktemp("postgresql")) as url:
        yield url


@pytest.fixture
def postgresql_url(postgresql_server):
    """The URL of a new, empty database on a real PostgreSQL."""
    import psycopg

    database = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgresql_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database}")
    return f"{postgresql_server}/{database}"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from infra.local_servers import run_s3_server

    with run_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty directory in a real S3 server, which this process and its children can reach."""
    from infra.local_servers import S3_BUCKET

    for variable, value in s3_server.get_environment().items():
        monkeypatch.setenv(variable, value)
    return StoragePath.parse(f"s3://{S3_BUCKET}/{uuid.uuid4().hex}")


@pytest.fixture
def versioned_s3(s3, s3_server):
    """Like `s3`, in a bucket that retains replaced and deleted objects."""
    client = s3_server.create_client()
    if "versioned" not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket="versioned")
        client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    return StoragePath.parse(f"s3://versioned{s3.path}")
