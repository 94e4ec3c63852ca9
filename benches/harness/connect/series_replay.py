"""A server that answers as Prometheus and Loki do. It makes each reply once, and then only sends it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, urlsplit

# 2026-09-01T00:00:00Z. From then, each series has a point a second, and the logs an entry a millisecond.
START = 1_788_220_800
SERIES = 200
STREAMS = 20


def labels(index: int) -> dict[str, str]:
    return {"instance": f"10.0.0.{index}:9100", "job": f"service-{index % 10}", "region": "eu-west-1"}


def value(index: int, second: int) -> float:
    """Up to ten digits, and sums of them are exact."""
    return (second * 7919 + index * 104_729) % 1_000_003 / 64


def entry(number: int) -> list[object]:
    line = (
        f'level=info caller=handler.go:{number % 400} msg="request finished" method=POST '
        f"path=/v1/chat/completions status=200 duration={number * 31 % 9000}ms account=account-{number % 977}"
    )
    own = {"structuredMetadata": {"trace_id": f"{number * 0x9E3779B97F4A7C15F39CC061 % 2**128:032x}"}}
    return [str((START * 1000 + number) * 10**6), line, own]


def envelope(kind: str, result: list[dict[str, object]]) -> bytes:
    reply = {"status": "success", "data": {"resultType": kind, "result": result}}
    return json.dumps(reply, separators=(",", ":")).encode()


@cache
def matrix(first: int, last: int) -> bytes:
    def series(index: int) -> dict[str, object]:
        values = [(second, repr(value(index, second))) for second in range(first, last + 1)]
        return {"metric": {"__name__": "load", **labels(index)}, "values": values}

    return envelope("matrix", [series(index) for index in range(SERIES)])


@cache
def streams(numbers: range) -> bytes:
    parts = (numbers[offset::STREAMS] for offset in range(STREAMS))
    return envelope(
        "streams",
        [{"stream": labels(part[0] % STREAMS), "values": list(map(entry, part))} for part in parts if part],
    )


def milliseconds(text: str) -> int:
    if text.isdigit():
        return int(text) * 1000 if len(text) <= 10 else int(text) // 10**6
    return round(datetime.fromisoformat(text).timestamp() * 1000)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        form = dict(parse_qsl(urlsplit(self.path).query))
        start, end = milliseconds(form["start"]), milliseconds(form["end"])
        if self.path.startswith("/loki/"):
            body = streams(range(start - START * 1000, end - START * 1000)[: int(form["limit"])])
        else:
            body = matrix(start // 1000, end // 1000)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def replaying() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            matrix.cache_clear()
            streams.cache_clear()
