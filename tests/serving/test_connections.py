"""Clients that stall, and requests for the longest ids."""

import socket
from contextlib import suppress

import psutil
import pytest

import factorflow
from factorflow.serving import server
from tests.serving.server_fixtures import build_reloader, make_ratings, serve_in_process, serve_in_subprocess
from tests.support.command import FACTORFLOW

POST_HEADERS = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
INCOMPLETE_BODY = POST_HEADERS + b'Content-Length: 100\r\n\r\n{"user":'
COMPLETE_REQUEST = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def open_connection(client, request):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=20)
    connection.sendall(request)
    return connection


@pytest.mark.parametrize(
    "request_bytes",
    [b"", POST_HEADERS, INCOMPLETE_BODY, COMPLETE_REQUEST + INCOMPLETE_BODY],
    ids=["nothing", "headers", "body", "second request"],
)
def test_server_closes_a_stalled_connection(model_directory, monkeypatch, request_bytes):
    monkeypatch.setattr(server, "STALL_TIMEOUT_SECONDS", 1.0)
    with (
        serve_in_process(build_reloader(model_directory)) as client,
        open_connection(client, request_bytes) as connection,
    ):
        with suppress(ConnectionResetError):
            while connection.recv(4096):  # raises TimeoutError if the connection stays open
                pass
        assert client.get("/health").status_code == 200


def test_server_exits_on_sigterm_despite_a_stalled_request(model_directory):
    with (
        serve_in_subprocess(FACTORFLOW, "serve", model_directory) as client,
        open_connection(client, INCOMPLETE_BODY),
    ):
        assert client.get("/health").status_code == 200
        [process] = [
            child for child in psutil.Process().children() if str(model_directory) in child.cmdline()
        ]
        process.terminate()
        _, alive = psutil.wait_procs([process], timeout=server.STALL_TIMEOUT_SECONDS - 5)
        assert not alive


@pytest.mark.parametrize("long_id", ["x" * 2048, "é" * 1024], ids=["ascii", "two-byte"])
def test_server_accepts_ids_of_the_maximum_length(tmp_path, long_id):
    frame = make_ratings().replace({"user": {"u9": long_id}, "item": {"i9": long_id}})
    factorflow.fit(frame, "bias").save(tmp_path / "model")
    pair = {"user": long_id, "item": long_id}
    with serve_in_process(build_reloader(tmp_path / "model")) as client:
        from_query = client.get("/predict", params=pair).json()
        [from_body] = client.post("/predict", json={"pairs": [pair]}).json()["predictions"]
    assert [row["known_user"] and row["known_item"] for row in (from_query, from_body)] == [True, True]
