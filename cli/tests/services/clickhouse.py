"""ClickHouse's own engine, chdb, behind an imitation of ClickHouse's HTTP interface.

    clickhouse.py FOLDER [--port N] [--tls CERTIFICATE KEY] [--user NAME:PASSWORD[:SETTING=VALUE,...]]...

Without `--user` there is one, `default`, with no password. A user's settings are its profile.
SQL, settings, types and deduplication are the engine's. Sign-in and the framing of errors are not.

For tests, `GET /requests` lists and forgets the statements so far, and `POST /spoil` takes a JSON
list of `{"if": TEXT, "then": WHAT}`. Each applies once, to a statement that holds TEXT:

    pass          nothing
    busy          refuse it as an overloaded server does
    lose_reply    run it, and hang up without a reply
    lose_request  hang up without running it
    drop_end      end a well-framed reply without Arrow's end marker
    untagged      report a failure in the middle of its reply as servers before 25.11 do
"""

import argparse
import base64
import email
import json
import re
import ssl
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import chdb
import lz4.block
import lz4.frame
from chdb.state import Connection, connect

NOT_SETTINGS = {
    *("query", "database", "default_format", "user", "password", "query_id", "quota_key", "decompress"),
    *("session_id", "session_timeout", "session_check", "wait_end_of_query", "buffer_size"),
    # It would ask for a dialect of the Native format that the embedded engine does not write.
    "client_protocol_version",
}
STATUSES = {47: 404, 60: 404, 62: 400, 81: 404, 115: 404, 194: 401, 497: 403, 516: 403}
TAG = "qzkxvbnmwrtplgdh"
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
INSERT = re.compile(rb"\s*(INSERT\s+INTO\s.*?)\s+FORMAT\s+(\w+)\s?", re.I | re.S)
FORMAT = re.compile(r"\sFORMAT\s+(\w+)\s*;?\s*$", re.I)


def quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def apply(session: Connection, settings: dict[str, str]) -> None:
    """In one statement, so that `readonly` does not forbid the settings that come with it."""
    if settings:
        session.query("SET " + ", ".join(f"`{name}` = {quoted(value)}" for name, value in settings.items()))


def decompress(body: bytes) -> bytes:
    """ClickHouse's own framing: a checksum, a method, two sizes and an LZ4 block."""
    blocks, at = [], 0
    while at < len(body):
        stored, size = struct.unpack_from("<II", body, at + 17)
        blocks.append(lz4.block.decompress(body[at + 25 : at + 16 + stored], uncompressed_size=size))
        at += 16 + stored
    return b"".join(blocks)


def arrow_stream(session: Connection, sql: str, parameters: dict[str, str]) -> Iterator[bytes]:
    """The engine gives each block as a whole stream, so schemas and end markers between them go."""
    is_first = True
    if re.match(r"\s*(SELECT|WITH)\b", sql, re.I):
        with session.send_query(sql, "ArrowStream", params=parameters) as blocks:
            for block in blocks:
                stream = block.bytes()
                start = 0 if is_first else 8 + struct.unpack_from("<I", stream, 4)[0]
                yield stream[start : -len(END_OF_STREAM)]
                is_first = False
    if is_first:
        yield session.query(sql, "ArrowStream", params=parameters).bytes().removesuffix(END_OF_STREAM)
    yield END_OF_STREAM


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def __init__(self, port: int, folder: str, users: list[str]) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.folder = folder
        # The engine stops when its last session closes.
        self.keeper = connect(folder)
        self.users: dict[tuple[str, str], dict[str, str]] = {}
        for user in users:
            name, password, profile = [*user.split(":", 2), ""][:3]
            self.users[name, password] = dict(parse_qsl(profile, separator=","))
        self.lock = threading.Lock()
        self.requests: list[dict[str, object]] = []
        self.spoils: list[dict[str, str]] = []

    def note(self, sql: str, settings: dict[str, str]) -> str:
        """Logs a statement, and returns how to spoil it."""
        with self.lock:
            self.requests = [*self.requests[-999:], {"sql": sql, "settings": settings}]
            found = next((at for at, spoil in enumerate(self.spoils) if spoil["if"] in sql), None)
            return "pass" if found is None else self.spoils.pop(found)["then"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        try:
            self.route()
        except ConnectionError:
            self.close_connection = True

    do_POST = do_GET

    def route(self) -> None:
        url, body = urlsplit(self.path), self.body()
        options = dict(parse_qsl(url.query, keep_blank_values=True))
        if url.path == "/spoil":
            self.server.spoils = json.loads(body)
            return self.whole(200, b"")
        if url.path == "/requests":
            with self.server.lock:
                requests, self.server.requests = self.server.requests, []
            return self.whole(200, json.dumps(requests).encode())
        if url.path == "/ping" or not (body or options):
            return self.whole(200, b"Ok.\n")
        if self.headers.get_content_type() == "multipart/form-data":
            form = email.message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
            )
            for part in form.get_payload():
                name = part.get_param("name", header="Content-Disposition")
                options[name] = part.get_payload(decode=True).decode()
            body = b""
        self.is_streaming, self.spoil = False, "pass"
        try:
            return self.statement(options, decompress(body) if options.get("decompress") == "1" else body)
        except (chdb.ChdbError, RuntimeError) as error:
            return self.fail(str(error))

    def body(self) -> bytes:
        if self.headers["Transfer-Encoding"] == "chunked":
            chunks = []
            while size := int(self.exactly(self.rfile.readline(), 3), 16):
                chunks.append(self.exactly(self.rfile.read(size), size))
                self.rfile.readline()
            self.rfile.readline()
            body = b"".join(chunks)
        else:
            size = int(self.headers["Content-Length"] or 0)
            body = self.exactly(self.rfile.read(size), size)
        return lz4.frame.decompress(body) if self.headers["Content-Encoding"] == "lz4" else body

    @staticmethod
    def exactly(data: bytes, size: int) -> bytes:
        if len(data) < size:
            raise ConnectionError("the request was cut short")
        return data

    def profile(self, options: dict[str, str]) -> dict[str, str]:
        name = self.headers["X-ClickHouse-User"] or options.get("user", "default")
        password = self.headers["X-ClickHouse-Key"] or options.get("password", "")
        scheme, _, credentials = self.headers.get("Authorization", "").partition(" ")
        if scheme == "Basic":
            name, _, password = base64.b64decode(credentials).decode().partition(":")
        if (name, password) not in self.server.users:
            raise RuntimeError(
                f"Code: 516. DB::Exception: {name}: Authentication failed: password is incorrect, or there is"
                " no user with such name.\n\nIf you use ClickHouse Cloud, the password can be reset in its"
                " console. (AUTHENTICATION_FAILED)"
            )
        return self.server.users[name, password]

    def statement(self, options: dict[str, str], body: bytes) -> None:
        profile = self.profile(options)
        parameters = {name[6:]: value for name, value in options.items() if name.startswith("param_")}
        settings = {n: v for n, v in options.items() if n not in NOT_SETTINGS and not n.startswith("param_")}
        prefix = options.get("query", "").encode()
        if insert := INSERT.match(prefix):
            sql = insert[1].decode()
        elif insert := INSERT.match(body[: 1 << 16]):
            sql, body = insert[1].decode(), body[insert.end() :]
        else:
            sql = (prefix + b"\n" + body).decode().strip()
        self.spoil = self.server.note(sql, settings)
        if self.spoil == "busy":
            raise RuntimeError("Code: 202. DB::Exception: Too many simultaneous queries.")
        if self.spoil == "lose_request":
            raise ConnectionError
        with closing(connect(self.server.folder)) as session:
            if "database" in options:
                session.query(f"USE `{options['database']}`")
            apply(session, profile)
            apply(session, settings | ({"readonly": "2"} if self.is_plain_get(profile, settings) else {}))
            if insert:
                with session.send_insert(sql, insert[2].decode()) as inserter:
                    inserter.append(body)
                    inserter.finish()
                return self.stream(iter(()))
            named = FORMAT.search(sql)
            format = named[1] if named else options.get("default_format", "TabSeparated")
            sql = FORMAT.sub("", sql)
            if format == "ArrowStream":
                with closing(arrow_stream(session, sql, parameters)) as chunks:
                    return self.stream(chunks)
            return self.stream(iter([session.query(sql, format, params=parameters).bytes()]))

    def is_plain_get(self, profile: dict[str, str], settings: dict[str, str]) -> bool:
        return self.command == "GET" and "readonly" not in profile | settings

    def stream(self, chunks: Iterator[bytes]) -> None:
        first = next(chunks, b"")
        if self.spoil == "lose_reply":
            raise ConnectionError
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        if self.spoil != "untagged":
            self.send_header("X-ClickHouse-Exception-Tag", TAG)
        self.end_headers()
        self.is_streaming = True
        self.chunk(first)
        for chunk in chunks:
            if not (self.spoil == "drop_end" and chunk == END_OF_STREAM):
                self.chunk(chunk)
        self.wfile.write(b"0\r\n\r\n")

    def chunk(self, data: bytes) -> None:
        if data:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def fail(self, message: str) -> None:
        found = re.search(r"Code: (\d+)\..*", message, re.S)
        code, message = (
            (int(found[1]), found[0]) if found else (1001, f"Code: 1001. DB::Exception: {message}")
        )
        text = f"{message} (version {chdb.engine_version} (official build))\n".encode()
        if not self.is_streaming:
            return self.whole(STATUSES.get(code, 500), text, code)
        if self.spoil != "untagged":
            mark, tag = b"\r\n__exception__\r\n", TAG.encode()
            text = b"%b%b\r\n%b%d %b%b" % (mark, tag, text, len(text), tag, mark)
        # The last chunk never comes, so that even a client which knows no better sees a failure.
        self.close_connection = True
        return self.chunk(text)

    def whole(self, status: int, body: bytes, code: int | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if code:
            self.send_header("X-ClickHouse-Exception-Code", str(code))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--user", action="append")
    parser.add_argument("--tls", nargs=2)
    arguments = parser.parse_args()
    server = Server(arguments.port, arguments.folder, arguments.user or ["default:"])
    if arguments.tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*arguments.tls)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    print(f"listening on {server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
