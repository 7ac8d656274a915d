import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import factorflow
from factorflow.readers.features import read_features
from tests.readers.file_formats import build_zip, read_rows

ARCHIVES = {
    "100k": {"u.data": "1\t2\t3\t881250949\n", "u1.base": "1\t2\t3\t881250949\n", "u.genre": "Drama|8\n"},
    "1m": {"ratings.dat": "1::2::3::978300760\n", "users.dat": "1::F::1::10::48067\n", "README": "Read me"},
    "32m": {
        "ratings.csv": "userId,movieId,rating,timestamp\n1,2,3.0,944249077\n",
        "movies.csv": 'movieId,title,genres\n2,"Fly, The (1986)",Horror|Sci-Fi\n',
        "tags.csv": "userId,movieId,tag,timestamp\n1,2,odd,944249077\n",
        "checksums.txt": "0123 ratings.csv\n",
    },
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path.partition("?")[0])
        etag = f'"{hash(body)}"'
        status = 404 if body is None else 304 if self.headers["If-None-Match"] == etag else 200
        self.server.statuses.append(status)
        self.send_response(status)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", len(body) + 9 * ("cut" in self.path) if status == 200 else 0)
        self.end_headers()
        self.wfile.write(body if status == 200 else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.statuses, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("FACTORFLOW_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("FACTORFLOW_MOVIELENS_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def publish_archive(server, size):
    server.files[f"/ml-{size}.zip"] = build_zip(
        {f"ml-{size}/{name}": text for name, text in ARCHIVES[size].items()}
    )


@pytest.mark.parametrize("size", ARCHIVES)
def test_movielens_is_downloaded_once_and_only_its_ratings_are_read(server, size):
    publish_archive(server, size)
    for _ in range(2):
        assert [row[:3] for row in read_rows(f"movielens:{size}")] == [("1", "2", 3)]
    assert server.statuses == [200]


def test_movielens_archives_provide_item_and_user_features(server):
    publish_archive(server, "32m"), publish_archive(server, "1m")
    assert read_features("movielens:32m", "item").titles.to_pylist() == ["Fly, The (1986)"]
    assert "gender=F" in read_features("movielens:1m", "user").tag_names


def test_movielens_error_page_is_reported_and_not_cached(server, read_error):
    server.files["/ml-1m.zip"] = b"<html>Please sign in</html>"
    assert "HTML" in read_error("movielens:1m")
    publish_archive(server, "1m")
    assert len(read_rows("movielens:1m")) == 1


def test_download_url_fetches_again_only_after_a_change(server):
    for rating in (3, 3, 4):
        server.files["/r.csv"] = f"1,2,{rating}".encode()
        assert read_rows(f"{server.url}/r.csv") == [("1", "2", rating)]
    assert server.statuses == [200, 304, 200]


def test_download_url_errors_omit_the_token(server, read_error):
    assert (
        read_error(f"{server.url}/gone.csv?token=s3cret")
        == f"{server.url}/gone.csv returned HTTP 404 Not Found."
    )
    server.files["/cut.csv"] = b"1,2,3\n"
    with pytest.raises(
        factorflow.ServiceUnavailableError, match=r"cut\.csv could not be downloaded completely"
    ):
        read_rows(f"{server.url}/cut.csv?token=s3cret")
