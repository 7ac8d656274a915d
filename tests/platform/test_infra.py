"""The code in infra/ that reserves ports and starts servers for the other tests."""

import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from infra import ports
from infra.local_hdfs import Hdfs
from infra.ports import reserve_port
from tests.conftest import ROOT


def test_reserve_port_is_unique_across_processes():
    parent_ports = [reserve_port() for _ in range(20)]
    program = "from infra.ports import reserve_port; print(*(reserve_port() for _ in range(20)))"
    child_ports = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)
    assert len({*parent_ports, *map(int, child_ports.split())}) == 40


def test_port_range_excludes_ephemeral_ports():
    for _ in range(500):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            assert listener.getsockname()[1] not in ports.PORTS


def test_reserve_port_skips_a_port_in_use(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        monkeypatch.setattr(ports, "PORTS", range(port, port + 100))
        assert reserve_port() > port


@pytest.mark.usefixtures("hadoop")
def test_hdfs_start_reports_the_cause_of_a_failure(tmp_path):
    hdfs = Hdfs(tmp_path)
    settings = ElementTree.parse(tmp_path / "conf/hdfs-site.xml")
    host, port = settings.findtext("property[name='dfs.datanode.address']/value").split(":")
    with (
        socket.create_server((host, int(port))),
        pytest.raises(RuntimeError, match=r"(?s)DataNode exited.*Address already in use"),
    ):
        hdfs.start()
