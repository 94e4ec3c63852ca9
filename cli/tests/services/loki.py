"""A fake of Grafana Loki's HTTP API, with the limits and quirks of its documentation and source.

    loki.py [--port N] [--user NAME:PASSWORD] [--tenants]

With `--tenants` a request needs `X-Scope-OrgID`. Tests have three more paths, which take JSON:

    POST /fake/load      a push to which no limit applies; "tenant" beside "streams" says whose
    POST /fake/limits    changes fields of `Limits`
    POST /fake/replies   a list of bodies to answer the next requests with, whatever they ask
"""

import argparse
import base64
import gzip
import json
import random
import re
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from logql import Entry, Labels, ParseError, Query, nanoseconds

SECOND = 10**9
HOUR = 3600 * SECOND


@dataclass(frozen=True)
class Limits:
    entries_per_query: int = 5000
    query_hours: int = 721
    query_series: int = 500
    request_bytes: int = 100 << 20
    line_bytes: int = 256 << 10
    oldest_hours: int = 168
    streams: int = 5000
    # Bytes a second, and at once.
    rate: int = 4 << 20
    burst: int = 6 << 20
    stream_rate: int = 3 << 20
    stream_burst: int = 15 << 20
    blocked: bool = False
    # Queries do not see what is older.
    retained_since: int = 0


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Bucket:
    def __init__(self) -> None:
        self.used, self.at = 0.0, time.monotonic()

    def allows(self, size: int, rate: int, burst: int) -> bool:
        self.used, self.at = max(0, self.used - (time.monotonic() - self.at) * rate), time.monotonic()
        fits = self.used + size <= burst
        self.used += size * fits
        return fits


def named(labels: Labels) -> str:
    return "{" + ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted(labels.items())) + "}"


def size(entries: list[Entry]) -> int:
    return sum(len(entry.line.encode()) + len(str(entry.metadata)) for entry in entries)


class Tenant:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # Of the entries equal in stream, time and line, Loki shows one.
        self.known: set[tuple[str, int, str]] = set()
        self.newest: dict[str, int] = {}
        self.buckets: dict[str, Bucket] = defaultdict(Bucket)

    def add(self, entry: Entry) -> None:
        stream = named(entry.stream)
        self.newest[stream] = max(entry.time, self.newest.get(stream, 0))
        if (key := (stream, entry.time, entry.line)) not in self.known:
            self.known.add(key)
            self.entries.append(entry)

    def push(self, streams: list[list[Entry]], limits: Limits) -> None:
        """Valid entries are stored whatever becomes of the others, and only the last error is told."""
        errors = [fault for entries in streams for entry in entries if (fault := invalid(entry, limits))]
        streams = [[entry for entry in entries if not invalid(entry, limits)] for entries in streams]
        if not self.buckets[""].allows(sum(map(size, streams)), limits.rate, limits.burst):
            raise Refusal(429, f"Ingestion rate limit exceeded for user (limit: {limits.rate} bytes/sec)")
        refusal = Refusal(400, errors[-1]) if errors else None
        for entries in filter(None, streams):
            stream = named(entries[0].stream)
            if stream not in self.newest and len(self.newest) >= limits.streams:
                refusal = Refusal(429, f"Maximum active stream limit exceeded when trying to create {stream}")
            elif not self.buckets[stream].allows(size(entries), limits.stream_rate, limits.stream_burst):
                refusal = Refusal(429, f"Per stream rate limit exceeded for stream '{stream}'")
            else:
                for entry in entries:
                    if entry.time < self.newest.get(stream, 0) - HOUR:
                        refusal = Refusal(400, f"entry ignored, reason: 'entry too far behind' for {stream}")
                    else:
                        self.add(entry)
        if refusal:
            raise refusal


def invalid(entry: Entry, limits: Limits) -> str | None:
    labels, age = entry.stream, time.time_ns() - entry.time
    faults = {
        "at least one label pair is required per stream": not labels,
        "Error parsing labels": not all(re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII) for name in labels),
        f"has {len(labels)} label names; limit 15": len(labels) > 15,
        "has label name too long": any(len(name) > 1024 for name in labels),
        "has label value too long": any(len(value) > 2048 for value in labels.values()),
        "has timestamp too old": age > limits.oldest_hours * HOUR,
        "has timestamp too new": age < -600 * SECOND,
        f"Max entry size '{limits.line_bytes}' bytes exceeded": len(entry.line.encode()) > limits.line_bytes,
        "has structured metadata too large": sum(len(k + v) for k, v in entry.metadata.items()) > 64 << 10,
        "has too many structured metadata labels": len(entry.metadata) > 128,
    }
    return next((f"stream '{named(labels)[:99]}': {fault}" for fault, holds in faults.items() if holds), None)


def pushed(request: dict[str, Any]) -> list[list[Entry]]:
    def entry(stream: Labels, at: object, line: object, metadata: Labels | None = None) -> Entry:
        metadata = metadata or {}
        if not all(isinstance(text, str) for text in (at, line, *stream.values(), *metadata.values())):
            raise Refusal(400, "loghttp.PushRequest.Streams: Value is not a string")
        return Entry(int(str(at)), str(line), stream, metadata)

    return [[entry(one["stream"], *value) for value in one["values"]] for one in request["streams"]]


def moment(text: str | None, default: int) -> int:
    if not text:
        return default
    if text.isdigit():
        return int(text) * (SECOND if len(text) <= 10 else 1)
    if not (match := re.fullmatch(r"([-\dT:]{19})(?:\.(\d{1,9}))?(Z|[-+]\d\d:\d\d)", text)):
        raise Refusal(400, f"could not parse time {text}")
    seconds = int(datetime.fromisoformat(match[1] + match[3]).timestamp())
    return seconds * SECOND + int((match[2] or "").ljust(9, "0"))


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(("127.0.0.1", options.port), Handler)
        self.options, self.limits, self.lock = options, Limits(), threading.Lock()
        self.tenants: dict[str, Tenant] = defaultdict(Tenant)
        self.replies: list[str] = []
        self.random = random.Random(1)

    def between(self, tenants: list[str], start: int, end: int) -> list[Entry]:
        """In order of time. The order within one nanosecond differs from request to request."""
        if end < start:
            raise Refusal(400, "end timestamp must not be before or equal to start time")
        found = []
        for name in tenants:
            entries = self.tenants[name].entries
            entries.sort(key=lambda entry: entry.time)
            bounds = (max(start, self.limits.retained_since), end)
            own = entries[slice(*(bisect_left(entries, at, key=lambda entry: entry.time) for at in bounds))]
            several = len(tenants) > 1
            found += [replace(e, stream=e.stream | {"__tenant_id__": name}) for e in own] if several else own
        self.random.shuffle(found)
        return sorted(found, key=lambda entry: entry.time)

    def query_range(self, tenants: list[str], form: dict[str, str], categorized: bool) -> dict[str, object]:
        query, limits = Query(form.get("query", "")), self.limits
        end = moment(form.get("end"), time.time_ns())
        start = moment(form.get("start"), end - HOUR)
        if end - start + query.range > limits.query_hours * HOUR:
            lengths = f"query length: {(end - start) // HOUR}h, limit: {limits.query_hours}h"
            raise Refusal(400, f"the query time range exceeds the limit ({lengths})")
        if query.function:
            return {"resultType": "matrix", "result": self.matrix(tenants, query, start, end, form["step"])}
        limit = int(form.get("limit", 100))
        if limit > limits.entries_per_query:
            figures = f"limit > max_entries_limit_per_query ({limit} > {limits.entries_per_query})"
            raise Refusal(400, f"max entries limit per query exceeded, {figures}")
        entries = self.between(tenants, start, end)[:: 1 if form.get("direction") == "forward" else -1]
        streams: dict[str, dict[str, Any]] = {}
        for entry in islice(query.filter(entries), limit):
            labels = entry.stream if categorized else entry.labels
            own = {"structuredMetadata": entry.metadata, "parsed": entry.parsed}
            value = [str(entry.time), entry.line, {kind: part for kind, part in own.items() if part}]
            stream = streams.setdefault(named(labels), {"stream": labels, "values": []})
            stream["values"].append(value[: 2 + categorized])
        flags = {"encodingFlags": ["categorize-labels"]} if categorized else {}
        return {"resultType": "streams", **flags, "result": [streams[name] for name in sorted(streams)]}

    def matrix(self, tenants: list[str], query: Query, start: int, end: int, length: str) -> object:
        step = nanoseconds(length)
        if (end - start) // step > 11_000:
            raise Refusal(400, "exceeded maximum resolution of 11,000 points per time series")
        # The query frontend moves both ends outwards.
        steps = range(start - start % step, end + -end % step + 1, step)
        result = query.matrix(self.between(tenants, steps[0] - query.range, steps[-1] + 1), steps)
        if len(result) > self.limits.query_series:
            raise Refusal(400, f"maximum of series ({self.limits.query_series}) reached for a single query")
        return result


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            with self.server.lock:
                text = self.route(body)
            status = 200 if text else 204
        except Refusal as refusal:
            status, text = refusal.status, refusal.message
        except ParseError as error:
            status, text = 400, f"parse error at line 1: syntax error: {error}"
        try:
            self.send_response(status)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())
        except ConnectionError:
            self.close_connection = True

    do_POST = do_GET

    def route(self, body: bytes) -> str:
        server, url = self.server, urlsplit(self.path)
        if url.path.startswith("/fake/"):
            return self.control(url.path, json.loads(body))
        if server.replies:
            return server.replies.pop(0)
        tenants = self.tenants()
        if url.path == "/loki/api/v1/push":
            return self.push(tenants, body)
        form = dict(parse_qsl(url.query) + parse_qsl(body.decode()))
        data: object
        if url.path == "/loki/api/v1/query_range":
            categorized = "categorize-labels" in self.headers.get("X-Loki-Response-Encoding-Flags", "")
            data = server.query_range(tenants, form, categorized) | {"stats": {"summary": {"execTime": 0.01}}}
        elif match := re.fullmatch(r"/loki/api/v1/(?:labels|label/(\w+)/values)", url.path):
            now = time.time_ns()
            streams = [e.stream for e in server.between(tenants, moment(form.get("start"), now - HOUR), now)]
            pairs = {pair for stream in streams for pair in stream.items()}
            data = sorted({value if match[1] else name for name, value in pairs if match[1] in (None, name)})
        else:
            raise Refusal(404, "404 page not found")
        return json.dumps({"status": "success"} | ({"data": data} if data else {}), separators=(",", ":"))

    def control(self, path: str, request: Any) -> str:
        if path == "/fake/limits":
            self.server.limits = replace(self.server.limits, **request)
        elif path == "/fake/replies":
            self.server.replies = request
        else:
            for entry in (entry for entries in pushed(request) for entry in entries):
                self.server.tenants[request.get("tenant", "fake")].add(entry)
        return ""

    def tenants(self) -> list[str]:
        options = self.server.options
        pair = base64.b64encode((options.user or "").encode()).decode()
        if options.user and self.headers.get("Authorization") != f"Basic {pair}":
            raise Refusal(401, "authentication error: invalid credentials")
        if options.tenants and not self.headers.get("X-Scope-OrgID"):
            raise Refusal(401, "no org id")
        return self.headers["X-Scope-OrgID"].split("|") if options.tenants else ["fake"]

    def push(self, tenants: list[str], body: bytes) -> str:
        limits = self.server.limits
        if len(tenants) > 1:
            raise Refusal(400, "multiple org IDs present")
        if self.headers.get_content_type() != "application/json":
            raise Refusal(400, "snappy: corrupt input")
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if len(body) > limits.request_bytes:
            raise Refusal(413, f"request body too large: {len(body)} bytes, limit: {limits.request_bytes}")
        if not (streams := pushed(json.loads(body))):
            raise Refusal(422, "error at least one valid stream is required for ingestion")
        if limits.blocked:
            raise Refusal(260, f"ingestion blocked for user {tenants[0]} with status code '260'")
        self.server.tenants[tenants[0]].push(streams, limits)
        return ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--user")
    parser.add_argument("--tenants", action="store_true")
    with Server(parser.parse_args()) as loki:
        print("listening on", loki.server_port, flush=True)
        loki.serve_forever()
