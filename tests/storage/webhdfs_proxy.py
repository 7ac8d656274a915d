"""A gateway on loopback in front of the test HDFS, which can replace responses or act like HttpFS."""

import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import requests

from infra.ports import reserve_port


def build_remote_exception(status, name, message):
    body = json.dumps({"RemoteException": {"exception": name, "message": message}}).encode()
    return lambda _: (status, {"Content-Length": len(body)}, body)


def create_certificate(directory):
    """Returns the paths of a new self-signed certificate for 127.0.0.1, and of its key."""
    cert, key = directory / "cert.pem", directory / "key.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *options.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return str(cert), str(key)


class WebHdfsProxy(ThreadingHTTPServer):
    def __init__(self, hdfs_server, gateway_path="", certificate=None):
        super().__init__(("127.0.0.1", reserve_port()), _Handler)
        self.name_node, self.gateway_path = f"http://{hdfs_server.web_address}", gateway_path
        self.origin = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.data_node_urls = []
        self.faults = {}  # ("name" or "data", op) -> function from the real body to (status, headers, body)
        self.is_httpfs = False
        self.before_request = lambda query: None
        self.required_authorization = None
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate[0])
            context.load_cert_chain(*certificate)
            context.verify_mode = ssl.CERT_REQUIRED
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/data/"):
            node, url = "data", proxy.data_node_urls[int(self.path.removeprefix("/data/"))]
        elif not self.path.startswith(f"{proxy.gateway_path}/webhdfs/v1"):
            return self.send_reply(404, {}, b"")
        elif self.headers.get("Authorization") != proxy.required_authorization:
            return self.send_reply(401, {"WWW-Authenticate": "Negotiate"}, b"")
        else:
            node, url = "name", proxy.name_node + self.path.removeprefix(proxy.gateway_path)
        if proxy.is_httpfs:
            url = url.replace("&renameoptions=OVERWRITE", "")
        query = {name: values[0] for name, values in parse_qs(urlsplit(url).query).items()}
        proxy.before_request(query)
        fault = proxy.faults.get((node, query["op"]))
        if fault and self.command != "GET":
            return self.send_reply(*fault(b""))
        response = requests.request(self.command, url, data=body, allow_redirects=False, timeout=60)
        headers = {"Content-Length": len(response.content)}
        if response.is_redirect:
            proxy.data_node_urls.append(response.headers["Location"])
            headers["Location"] = (
                f"{proxy.origin}/data/{proxy.data_node_urls.index(response.headers['Location'])}"
            )
        self.send_reply(
            *fault(response.content) if fault else (response.status_code, headers, response.content)
        )

    do_GET = do_PUT = do_DELETE = forward_request

    def send_reply(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
