"""docker-compose.yml as Docker Compose resolves it, which needs no Docker engine."""

import asyncio
import json
import subprocess

import rattler

from factorflow import paths
from factorflow.storage.locking import hold_lock
from infra.make_secrets import write_secrets

ROOT = paths.get_shipped_directory("infra").parent


def install_compose():
    prefix = paths.get_cache_directory() / "docker-compose"
    prefix.parent.mkdir(parents=True, exist_ok=True)

    async def install():
        platform = rattler.VirtualPackage.detect()
        packages = await rattler.solve(["conda-forge"], ["docker-compose"], virtual_packages=platform)
        await rattler.install(packages, prefix, show_progress=False)

    with hold_lock(prefix.with_suffix(".lock")):
        if not (prefix / "bin" / "docker-compose").exists():
            asyncio.run(install())
    return prefix / "bin" / "docker-compose"


def run_compose_config(secrets_file):
    command = [install_compose(), "--env-file", secrets_file, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env={})


def load_compose_services(directory):
    write_secrets(directory / ".env")
    process = run_compose_config(directory / ".env")
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)["services"]
