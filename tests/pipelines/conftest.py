import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def write_older_settings(run, **overrides):
    """Rewrites the settings of `run` as a release did that recorded no redactions."""
    record = run.settings_record
    record.path.write_json({"format": 1, "settings": record.read().values | overrides})


class ExportHandler(BaseHTTPRequestHandler):
    """Serves `server.frames`, which is keyed by path and query string, as CSV."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        frame = self.server.frames.get(self.path)
        body = b"" if frame is None else frame.to_csv(index=False).encode()
        self.send_response(404 if frame is None else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def export_server(monkeypatch, tmp_path):
    monkeypatch.setenv("FACTORFLOW_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FACTORFLOW_CONFIG", str(tmp_path / "factorflow.toml"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), ExportHandler) as server:
        server.frames, server.requests, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
