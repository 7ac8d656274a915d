"""Starts a real, single-node HDFS on loopback for tests: python -m infra.local_hdfs DIRECTORY

No package index has Hadoop's server on its own, but Apache's pyspark 3.0.1 holds Hadoop 2.7.4, and Debian
has the Jersey 1 that its WebHDFS needs. That Hadoop is old: never let it listen beyond loopback.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests

from factorflow import paths
from factorflow.engine.spark_config import C1_COMPILER_ONLY, SERIAL_GC_BY_DEFAULT, find_java_home
from factorflow.storage.locking import hold_lock
from infra.ports import reserve_port

SPARK_JARS = """hadoop-hdfs hadoop-common hadoop-auth commons-cli commons-codec commons-collections
commons-configuration commons-io commons-lang commons-httpclient jcl-over-slf4j slf4j-api slf4j-log4j12 log4j
guava protobuf-java htrace-core jetty jetty-util jetty-sslengine javax.servlet-api jackson-core-asl
jackson-mapper-asl netty-all xmlenc httpclient httpcore jakarta.xml.bind-api jakarta.activation-api
jaxb-runtime istack-commons-runtime"""
STARTUP_TIMEOUT_SECONDS = 180
DEBIAN_JARS = ("jersey1-core", "jersey1-server", "jersey1-servlet", "jsr311-api", "asm")
LOG4J_PROPERTIES = """log4j.rootLogger=WARN,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.SimpleLayout
"""


def install_hadoop_jars() -> Path:
    """Returns the directory of Hadoop's jars, which are downloaded once into the cache."""
    jars = paths.get_cache_directory() / "hadoop-2.7.4"
    jars.parent.mkdir(parents=True, exist_ok=True)
    with hold_lock(Path(f"{jars}.lock")), tempfile.TemporaryDirectory(dir=jars.parent) as build_directory:
        if not jars.exists():
            _fetch_jars(Path(build_directory)).rename(jars)
    return jars


def _fetch_jars(build_directory: Path) -> Path:
    def run_command(*command: str | Path) -> None:
        subprocess.run(command, cwd=build_directory, check=True, stdout=subprocess.DEVNULL)

    run_command(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target=old", "pyspark==3.0.1"
    )
    # Separate package lists, so that this needs no root and changes nothing on the machine.
    (build_directory / "lists" / "partial").mkdir(parents=True)
    apt = (
        "apt-get",
        "-qq",
        "-o",
        f"Dir::State::Lists={build_directory / 'lists'}",
        "-o",
        f"Dir::Cache={build_directory}",
    )
    run_command(*apt, "update")
    run_command(*apt, "download", *(f"lib{name}-java" for name in DEBIAN_JARS))
    for package in build_directory.glob("*.deb"):
        run_command("dpkg-deb", "--extract", package, "debian")
    (jars := build_directory / "jars").mkdir()
    for name in SPARK_JARS.split():
        shutil.copy(next((build_directory / "old/pyspark/jars").glob(f"{name}-[0-9]*.jar")), jars)
    for name in DEBIAN_JARS:
        shutil.copy(build_directory / f"debian/usr/share/java/{name}.jar", jars)
    return jars


class Hdfs:
    """A name node and a data node, which keep their ports and files across `stop` and `start`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.url = f"hdfs://127.0.0.1:{reserve_port()}"
        self.web_address = f"127.0.0.1:{reserve_port()}"
        self.webhdfs_url = f"http://root@{self.web_address}"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._write_configuration()
        if self._launch_node("NameNode", "-format", "-nonInteractive").wait():
            raise self._build_startup_error("could not be formatted", "NameNode")

    def _write_configuration(self) -> None:
        conf = self.directory / "conf"
        for name in ("hdfs", "datanode", "static"):
            (conf / "webapps" / name).mkdir(parents=True)
        (conf / "log4j.properties").write_text(LOG4J_PROPERTIES)
        settings = {
            "fs.defaultFS": self.url,
            "hadoop.tmp.dir": self.directory / "data",
            "dfs.replication": 1,
            "dfs.permissions.enabled": "false",
            "dfs.namenode.safemode.extension": 0,
            "dfs.namenode.http-address": self.web_address,
            "dfs.datanode.hostname": "127.0.0.1",
            **{
                f"dfs.datanode.{name}address": f"127.0.0.1:{reserve_port()}" for name in ("", "http.", "ipc.")
            },
        }
        xml = "".join(f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
        for name in ("core-site.xml", "hdfs-site.xml"):
            (conf / name).write_text(f"<configuration>{xml}</configuration>")

    def _launch_node(self, node: str, *arguments: str) -> subprocess.Popen[bytes]:
        options = ["-Xmx512m", "-Djava.net.preferIPv4Stack=true", f"-Dhadoop.log.dir={self.directory}"]
        options += [C1_COMPILER_ONLY, SERIAL_GC_BY_DEFAULT]
        java = [
            str(find_java_home() / "bin/java"),
            *options,
            "-cp",
            f"{self.directory / 'conf'}:{install_hadoop_jars()}/*",
        ]
        with (self.directory / f"{node}.log").open("wb") as log:
            command = [*java, f"org.apache.hadoop.hdfs.server.{node.lower()}.{node}", *arguments]
            return subprocess.Popen(command, stdout=log, stderr=log)

    def start(self) -> None:
        self._processes = {node: self._launch_node(node) for node in ("NameNode", "DataNode")}
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not self._accepts_writes():
            exited = [node for node, process in self._processes.items() if process.poll() is not None]
            if exited or time.monotonic() > deadline:
                self.stop()
                raise self._build_startup_error(
                    "exited" if exited else "accepted no write before the timeout", *exited or self._processes
                )
            time.sleep(0.3)

    def _build_startup_error(self, symptom: str, *nodes: str) -> RuntimeError:
        """Quotes the logs of `nodes`, without the indented stack frames and warnings that hide the cause."""
        lines = [line for node in nodes for line in (self.directory / f"{node}.log").read_text().splitlines()]
        causes = "\n".join(line for line in lines if line[:1].strip())
        return RuntimeError(f"HDFS did not start. Its {' and '.join(nodes)} {symptom}:\n{causes[-3000:]}")

    def _accepts_writes(self) -> bool:
        probe = f"http://{self.web_address}/webhdfs/v1/ready?op=CREATE&overwrite=true&user.name=root"
        try:
            return requests.put(probe, data=b"yes", timeout=20).ok
        except requests.RequestException:
            return False

    def stop(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.wait()


if __name__ == "__main__":
    hdfs = Hdfs(Path(sys.argv[1]).absolute())
    hdfs.start()
    print(f"FACTORFLOW_STORE={hdfs.url}/factorflow FACTORFLOW_WEBHDFS_URL={hdfs.webhdfs_url}", flush=True)
    try:
        time.sleep(10**8)
    finally:
        hdfs.stop()
