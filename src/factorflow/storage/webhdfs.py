"""HDFS over HTTP, which needs no Java: an endpoint's settings, and a client that checks every response."""

import errno
import io
import os
import posixpath
import socket
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

import requests
from fsspec.implementations.webhdfs import WebHDFS
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from factorflow.errors import FactorflowError, InvalidInputError, ServiceUnavailableError
from factorflow.storage.fencing import verify_leases

URL_VARIABLE = "FACTORFLOW_WEBHDFS_URL"
SETTING_NAMES = f"{URL_VARIABLE} (in Airflow, the connection webhdfs_default)"
API_PATH = "/webhdfs/v1"
TIMEOUT_SECONDS = (10, 300)  # to connect, and between bytes
CHUNK_BYTES = 1 << 20
MAX_READ_ATTEMPTS = 3


@dataclass(frozen=True)
class Endpoint:
    """How to reach one cluster. Its URL form, which executors and child processes receive, is
    `https://USER:PASSWORD@HOST:PORT/GATEWAY/PATH?verify=CA_FILE&cert=FILE&key=FILE&kerberos=true&cluster=NAME`.
    """

    host: str
    port: int
    use_ssl: bool = False
    gateway_path: str = ""
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    verify: bool | str = True
    cert: str | None = None
    key: str | None = None
    kerberos: bool = False
    clusters: tuple[str, ...] = ()  # other hosts and nameservices by which hdfs:// URLs name this cluster
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    @classmethod
    def from_url(cls, url: str) -> Endpoint:
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.hostname:
                query = parse_qs(parts.query)
                extra: dict[str, Any] = {name: ",".join(values) for name, values in query.items()}
                extra["use_ssl"] = parts.scheme == "https"
                extra["headers"] = dict(header.split(":", 1) for header in query.get("header", []))
                user, password = (unquote(part or "") for part in (parts.username, parts.password))
                return cls.from_connection(parts.hostname, parts.port, parts.path, user, password, extra)
        raise InvalidInputError(
            f"{URL_VARIABLE} must have the form http://USER@HOST:PORT or https://USER@HOST:PORT."
        )

    @classmethod
    def from_connection(
        cls,
        host: str,
        port: int | None,
        schema: str | None,
        login: str | None,
        password: str | None,
        extra: Mapping[str, Any],
    ) -> Endpoint:
        """Builds an endpoint from the fields of an Airflow connection of type `webhdfs`."""
        use_ssl = _parse_boolean(extra.get("use_ssl")) is True
        gateway_path = f"/{(schema or '').strip('/')}".removesuffix(API_PATH).rstrip("/")
        http_port, https_port = (80, 443) if gateway_path else (9870, 9871)
        verify = _parse_boolean(extra.get("verify"))
        headers = dict(extra.get("headers") or {})
        if cookies := extra.get("cookies"):
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        return cls(
            host=host,
            port=port or (https_port if use_ssl else http_port),
            use_ssl=use_ssl,
            gateway_path=gateway_path,
            user=login or None,
            password=password or None,
            verify=(_resolve_path(extra.get("verify")) or True) if verify is None else verify,
            cert=_resolve_path(extra.get("cert")),
            key=_resolve_path(extra.get("key")),
            kerberos=_parse_boolean(extra.get("kerberos")) is True,
            clusters=tuple(filter(None, extra.get("cluster", "").split(","))),
            headers=tuple(headers.items()),
        )

    @property
    def base_url(self) -> str:
        """The URL without credentials, so that messages can show it."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.use_ssl else 'http'}://{host}:{self.port}{self.gateway_path}"

    def _get_options(self) -> dict[str, Any]:
        options = {"cert": self.cert, "key": self.key, "cluster": ",".join(self.clusters)}
        flags = {"verify": self.verify, "kerberos": self.kerberos}
        return flags | {name: value for name, value in options.items() if value}

    def to_url(self) -> str:
        login = f"{quote(self.user or '', safe='')}:{quote(self.password or '', safe='')}@"
        query = self._get_options() | {"header": [f"{name}:{value}" for name, value in self.headers]}
        return f"{self.base_url.replace('://', f'://{login}', 1)}?{urlencode(query, doseq=True)}"

    def to_connection(self) -> dict[str, Any]:
        """Returns an Airflow connection, in its JSON form."""
        return {
            "conn_type": "webhdfs",
            "host": self.host,
            "port": self.port,
            "schema": self.gateway_path.lstrip("/") or None,
            "login": self.user,
            "password": self.password,
            "extra": self._get_options() | {"use_ssl": self.use_ssl, "headers": dict(self.headers)},
        }


def _parse_boolean(value: object) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())


def _resolve_path(path: str | None) -> str | None:
    """Makes `path` absolute, because tasks and executors have other working directories."""
    return str(Path(path).expanduser().absolute()) if path else None


_configured_endpoint: Endpoint | None = None


def configure_endpoint(endpoint: Endpoint | None) -> None:
    """Makes this process use `endpoint`, instead of FACTORFLOW_WEBHDFS_URL. None resets it."""
    global _configured_endpoint
    _configured_endpoint = endpoint


def get_endpoint_environment() -> dict[str, str]:
    """Returns the variables that pass the configured endpoint to a child process."""
    return {URL_VARIABLE: _configured_endpoint.to_url()} if _configured_endpoint else {}


def resolve_webhdfs_url(name_node: str) -> str:
    """Returns the endpoint URL of the cluster `hdfs://NAME_NODE/`. An empty `name_node` is the default."""
    host = _parse_host(name_node)
    url = _configured_endpoint.to_url() if _configured_endpoint else os.environ.get(URL_VARIABLE)
    if not url:
        if not host:
            raise InvalidInputError(f"The hdfs:// URL names no host. Add one, or set {URL_VARIABLE}.")
        return f"http://[{host}]" if ":" in host else f"http://{host}"
    endpoint = Endpoint.from_url(url)
    store = os.environ.get("FACTORFLOW_STORE", "")
    store_host = _parse_host(store.split("/")[2]) if store.startswith("hdfs://") else ""
    known_hosts = {"", endpoint.host.lower(), store_host, *map(_parse_host, endpoint.clusters)}
    if host not in known_hosts and not _is_same_cluster(url, host):
        raise InvalidInputError(
            f"hdfs://{host} is not the cluster at {endpoint.base_url}, which {SETTING_NAMES} selects. "
            f"If both name the same cluster, add ?cluster={host} to the variable, or "
            f'"cluster": "{host}" to the extra of the connection.'
        )
    return endpoint.to_url()


def _parse_host(authority: str) -> str:
    return urlsplit(f"//{authority}").hostname or ""


@cache
def _is_same_cluster(url: str, host: str) -> bool:
    """Returns whether `host` is the name that the name node reports, or a DNS alias of the endpoint."""
    client = get_client(url)
    if host == _parse_host(client.fetch_rpc_address()):
        return True
    try:
        return socket.gethostbyname(host) == socket.gethostbyname(client.endpoint.host)
    except OSError, UnicodeError:
        return False


class HdfsPermissionError(FactorflowError, PermissionError):
    """HDFS denied this user access to a path."""

    errno = errno.EACCES  # readers report an OSError without an errno as a damaged file


class WebHdfsClient(WebHDFS):
    """fsspec's client, with timeouts, checked responses, one-request writes and a rename like POSIX's.

    A `permission` is a mode such as 0o600. Without one, HDFS gives files 0o644 and directories 0o755.
    """

    cachable = False

    def __init__(self, endpoint: Endpoint) -> None:
        AbstractFileSystem.__init__(self)
        self.endpoint = endpoint
        self._thread_state = threading.local()
        self._has_atomic_overwrite = False  # until a response shows that the server is not HttpFS

    def _get_session(self) -> requests.Session:
        """Returns this thread's session, because a Kerberos handshake has state."""
        if not hasattr(self._thread_state, "session"):
            session, endpoint = requests.Session(), self.endpoint
            session.headers.update(endpoint.headers)
            session.cert = (endpoint.cert, endpoint.key) if endpoint.cert and endpoint.key else endpoint.cert
            if endpoint.kerberos:
                session.auth = _create_kerberos_auth()
            elif endpoint.password:
                session.auth = (endpoint.user or "", endpoint.password)
            self._thread_state.session = session
        return self._thread_state.session

    @contextmanager
    def _translate_transport_errors(self, path: str) -> Iterator[None]:
        address = self.endpoint.base_url
        try:
            yield
        except requests.exceptions.SSLError as error:
            cause = getattr(error.args[0], "reason", error)
            raise ServiceUnavailableError(
                f"The TLS connection to HDFS at {address} failed: {cause}. "
                f"Check verify, cert and key in {SETTING_NAMES}."
            ) from None
        except (requests.ConnectionError, requests.Timeout) as error:
            peer = urlsplit(getattr(error.request, "url", None) or address)
            is_data_node = (peer.hostname, peer.port) != (self.endpoint.host.lower(), self.endpoint.port)
            raise ServiceUnavailableError(
                f"The HDFS data node at {peer.netloc} does not answer. Start it, or make it reachable."
                if is_data_node
                else f"HDFS does not answer at {address}. Start it, or correct {SETTING_NAMES}."
            ) from None
        except requests.RequestException as error:
            raise ServiceUnavailableError(
                f"HDFS at {address} sent a truncated or invalid response for {path} "
                f"({type(error).__name__}). Try again."
            ) from None

    def _send_request(self, method: str, url: str, path: str, **options: Any) -> requests.Response:
        endpoint = self.endpoint
        for file in (endpoint.verify, endpoint.cert, endpoint.key):
            if isinstance(file, str) and endpoint.use_ssl and not Path(file).exists():
                raise FactorflowError(
                    f"{file}, which {SETTING_NAMES} names, does not exist on {socket.gethostname()}."
                )
        with self._translate_transport_errors(path):
            # As a session attribute, `verify` would lose to REQUESTS_CA_BUNDLE.
            response = self._get_session().request(
                method, url, timeout=TIMEOUT_SECONDS, verify=endpoint.verify, **options
            )
            if not response.ok:
                raise _build_error(response, endpoint.base_url, path)
        return response

    def _call(
        self,
        op: str,
        method: str = "get",
        path: str = "/",
        *,
        redirect: bool = True,
        stream: bool = False,
        **parameters: Any,
    ) -> requests.Response:
        endpoint = self.endpoint
        user = None if endpoint.password or endpoint.kerberos else endpoint.user
        url = f"{endpoint.base_url}{API_PATH}{quote(path, safe='/=')}"
        query = {"op": op, "user.name": user, **parameters}  # requests leaves out None
        return self._send_request(method, url, path, params=query, allow_redirects=redirect, stream=stream)

    def _parse_field(self, response: requests.Response, name: str, path: str) -> Any:
        try:
            return response.json()[name]
        except ValueError, KeyError, TypeError:
            raise ServiceUnavailableError(
                f"HDFS at {self.endpoint.base_url} sent a truncated or invalid response for {path}. "
                f"Try again, or correct {SETTING_NAMES}."
            ) from None

    def fetch_rpc_address(self) -> str:
        """Returns the name node's `host:port` or nameservice, or "" behind a gateway, which hides it."""
        # The first step of a CREATE creates nothing: it only redirects to a data node.
        with suppress(PermissionError):
            response = self._call("CREATE", "put", "/", redirect=False)
            query = parse_qs(urlsplit(response.headers.get("Location", "")).query)
            return query.get("namenoderpcaddress", [""])[0]
        return ""

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        status = self._parse_field(self._call("GETFILESTATUS", path=path), "FileStatus", path)
        return self._process_info(status | {"name": path})

    def ls(self, path: str, detail: bool = False, **_: Any) -> list[Any]:
        listing = self._parse_field(self._call("LISTSTATUS", path=path), "FileStatuses", path)
        statuses = [
            self._process_info(status | {"name": posixpath.join(path, status["pathSuffix"])})
            for status in sorted(listing["FileStatus"], key=lambda status: status["pathSuffix"])
        ]
        return statuses if detail else [status["name"] for status in statuses]

    def _get_type(self, path: str) -> str | None:
        try:
            return self.info(path)["type"]
        except FileNotFoundError, NotADirectoryError:
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._get_type(path) is not None  # fsspec's would return False when HDFS is down

    def _open(self, path: str, mode: str = "rb", **_: Any) -> AbstractBufferedFile:
        if mode != "rb":
            raise ValueError(f"mode is {mode!r}, but only 'rb' is supported. Write with pipe_file.")
        return _HdfsReader(self, path, mode, block_size=self.blocksize)

    def read_range(self, path: str, offset: int, length: int) -> bytes:
        content = self._call("OPEN", path=path, offset=offset, length=length).content
        if len(content) != length:
            raise self._build_length_error(path, len(content), length)
        return content

    def _download_file(self, path: str, output: IO[bytes]) -> None:
        # A response without Content-Length can end early with no error, so the file's size decides.
        # The sizes also differ if the file is replaced between the two requests, hence the attempts.
        for _ in range(MAX_READ_ATTEMPTS):
            output.seek(0)
            output.truncate()
            with (
                self._call("OPEN", path=path, stream=True) as response,
                self._translate_transport_errors(path),
            ):
                output.writelines(response.iter_content(CHUNK_BYTES))
            if output.tell() == (size := self.info(path)["size"]):
                return
        raise self._build_length_error(path, output.tell(), size)

    def _build_length_error(self, path: str, received: int, expected: int) -> ServiceUnavailableError:
        return ServiceUnavailableError(
            f"HDFS at {self.endpoint.base_url} sent {received:,} bytes of {path} instead of {expected:,}. "
            "Try again."
        )

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        if start is not None or end is not None:
            return super().cat_file(path, start, end)
        self._download_file(path, content := io.BytesIO())
        return content.getvalue()

    def get_file(self, rpath: str, lpath: str, **_: Any) -> None:
        try:
            with Path(lpath).open("wb") as file:
                self._download_file(rpath, file)
        except BaseException:
            Path(lpath).unlink(missing_ok=True)
            raise

    def pipe_file(self, path: str, value: bytes | IO[bytes], permission: int | None = None, **_: Any) -> None:
        mode = _format_permission(permission)
        response = self._call("CREATE", "put", path, redirect=False, overwrite="true", permission=mode)
        if response.is_redirect:
            headers = {"content-type": "application/octet-stream"}
            url = response.headers["Location"]
            response = self._send_request(
                "put", url, path, data=value, headers=headers, allow_redirects=False
            )
            if response.status_code == requests.codes.created:
                return
        raise _build_error(response, self.endpoint.base_url, path)

    def mkdir(self, path: str, permission: int | None = None, **_: Any) -> None:
        """Creates missing parents too. A directory that exists keeps its permission."""
        response = self._call("MKDIRS", "put", path, permission=_format_permission(permission))
        if not self._parse_field(response, "boolean", path):
            raise FactorflowError(f"HDFS at {self.endpoint.base_url} did not create the directory {path}.")

    def chmod(self, path: str, permission: int) -> None:
        self._call("SETPERMISSION", "put", path, permission=_format_permission(permission))

    def rm(self, path: str, recursive: bool = False, **_: Any) -> None:
        verify_leases()
        response = self._call("DELETE", "delete", path, recursive=str(recursive).lower())
        if not self._parse_field(response, "boolean", path) and self.exists(path):
            raise FactorflowError(f"HDFS at {self.endpoint.base_url} did not delete {path}.")

    def replace(self, source: str, target: str) -> None:
        """Like `os.replace`: replaces a file or an empty directory, and raises OSError for any other."""
        verify_leases()
        if not self._has_atomic_overwrite:
            if self.info(source)["type"] == "directory":
                return self._replace_directory(source, target)
            if self._get_type(target) == "directory":
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), target)
        if not self._rename(source, target):
            self._replace_file_in_steps(source, target)

    def _rename(self, source: str, target: str) -> bool:
        """Returns whether `source` was renamed.

        A name node honours OVERWRITE and sends no body. HttpFS ignores it: it returns false for a
        target that is a file, and moves the source into a target that is a directory.
        """
        response = self._call("RENAME", "put", source, destination=target, renameoptions="OVERWRITE")
        if response.content or (not self._has_atomic_overwrite and self.exists(source)):
            return self._parse_field(response, "boolean", source)
        self._has_atomic_overwrite = True
        return True

    def _replace_directory(self, source: str, target: str) -> None:
        not_empty = OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), target)
        if self._get_type(target) == "directory":
            if self.ls(target):
                raise not_empty
            self.rm(target)
        name = posixpath.basename(source)
        has_child_of_same_name = self.exists(f"{source}/{name}")
        if not self._rename(source, target):
            raise OSError(f"HDFS at {self.endpoint.base_url} did not rename {source} to {target}.")
        if not self._has_atomic_overwrite and not has_child_of_same_name and self.exists(f"{target}/{name}"):
            self._rename(f"{target}/{name}", source)  # another writer created the target first
            raise not_empty

    def _replace_file_in_steps(self, source: str, target: str) -> None:
        """Replaces `target` through HttpFS. The old file is renamed first, so a failure can restore it."""
        backup = posixpath.join(posixpath.dirname(target), f".staging-{uuid.uuid4().hex}")
        try:
            if not (self._rename(target, backup) and self._rename(source, target)):
                raise OSError(f"HDFS at {self.endpoint.base_url} did not rename {source} to {target}.")
        finally:
            if self.exists(target) or self._rename(backup, target):
                self.rm(backup)


class _HdfsReader(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        start, end = max(start, 0), min(end, self.size)
        return self.fs.read_range(self.path, start, end - start) if start < end else b""


def _format_permission(permission: int | None) -> str | None:
    return None if permission is None else f"{permission:o}"


def _create_kerberos_auth() -> Any:
    try:
        from requests_kerberos import OPTIONAL, HTTPKerberosAuth
    except ImportError:
        raise FactorflowError('Kerberos needs the "hdfs" extra of factorflow.') from None
    return HTTPKerberosAuth(mutual_authentication=OPTIONAL)  # data nodes take a token, and do not negotiate


def _build_error(response: requests.Response, address: str, path: str) -> Exception:
    """Returns the error for a failed `response`.

    It is an OSError only where a local filesystem would raise one, since readers report those as a bad file.
    """
    try:
        remote = response.json()["RemoteException"]
        name, message = remote["exception"], (remote.get("message") or "").strip().partition("\n")[0]
    except ValueError, KeyError, TypeError:
        name, message = "", f"HTTP {response.status_code} {response.reason}"
    cause = f"{name}: {message}" if name else message
    prefix = f"HDFS at {address}"
    if "StandbyException" in cause or "in state standby" in cause:
        return ServiceUnavailableError(
            f"{prefix} is a standby name node. Name the active one in {SETTING_NAMES}."
        )
    if "QuotaExceededException" in cause or "No space left" in cause:
        return FactorflowError(f"{prefix} has no space for {path}: {cause}. Free space, or raise the quota.")
    if "could only be" in cause:  # "... replicated to 0 nodes", or in Hadoop 3 "... written to 0 of the"
        return ServiceUnavailableError(
            f"{prefix} cannot store {path}: its data nodes are full or down. {cause}"
        )
    if name == "FileNotFoundException":
        return FileNotFoundError(errno.ENOENT, message)
    if name == "ParentNotDirectoryException" or "is not a directory" in message:
        return NotADirectoryError(errno.ENOTDIR, message)
    if name == "FileAlreadyExistsException":
        return FileExistsError(errno.EEXIST, message)
    if name == "PathIsNotEmptyDirectoryException" or (name == "IOException" and "rename" in message.lower()):
        return OSError(message)
    if name == "AccessControlException":
        return HdfsPermissionError(f"{prefix} denied access to {path}: {message}")
    if name == "InvalidPathException" or "Invalid path name" in message or "valid DFS filename" in message:
        return InvalidInputError(f"{path} is not a valid path in HDFS: {message}")
    if (
        name == "SecurityException"
        or response.status_code == 401
        or (response.status_code, name) == (403, "")
    ):
        return FactorflowError(
            f"{prefix} rejected the credentials: {cause}. Check the login in {SETTING_NAMES}, "
            "or the Kerberos ticket."
        )
    return ServiceUnavailableError(f"{prefix} failed a request for {path}: {cause}")


@cache
def get_client(url: str) -> WebHdfsClient:
    """Returns this process's client for the endpoint `url`."""
    return WebHdfsClient(Endpoint.from_url(url))
