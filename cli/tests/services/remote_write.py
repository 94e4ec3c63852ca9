"""Fills a real server by remote write, with no code of Weir's.

    remote_write.py URL < series.json

The input lists `{"labels": {…}, "samples": [[MILLISECONDS, VALUE], …]}`. A value is a number, its
text (`"NaN"`), or a native histogram as `{"sum": …, "zero": COUNT, "positive": [COUNT, …]}` whose
buckets end at 1, 2, 4 and so on.
"""

import json
import struct
import sys
from itertools import pairwise
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def whole(tag: int, number: int) -> bytes:
    return varint(tag << 3) + varint(number)


def double(tag: int, number: float) -> bytes:
    return varint(tag << 3 | 1) + struct.pack("<d", number)


def nested(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    return varint(tag << 3 | 2) + varint(len(content)) + content


def point(millis: int, value: Any) -> bytes:
    if not isinstance(value, dict):
        return nested(2, double(1, float(value)), whole(2, millis))
    counts = value["positive"]
    deltas = [after - before for before, after in pairwise([0, *counts])]
    return nested(
        4,
        whole(1, value["zero"] + sum(counts)),
        double(3, value["sum"]),
        double(5, 0.25),
        whole(6, value["zero"]),
        nested(11, whole(2, len(counts))),
        nested(12, *(varint(delta << 1 ^ delta >> 63) for delta in deltas)),
        whole(15, millis),
    )


def snappy(plain: bytes) -> bytes:
    """A valid block that holds one literal."""
    return varint(len(plain)) + b"\xfc" + struct.pack("<I", len(plain) - 1) + plain


def write(url: str, series: list[dict[str, Any]]) -> None:
    def encode(one: dict[str, Any]) -> bytes:
        pairs = sorted(one["labels"].items())
        labels = (nested(1, nested(1, name.encode()), nested(2, value.encode())) for name, value in pairs)
        return nested(1, *labels, *(point(*sample) for sample in one["samples"]))

    headers = {"Content-Encoding": "snappy", "Content-Type": "application/x-protobuf"}
    request = Request(f"{url}/api/v1/write", snappy(b"".join(map(encode, series))), headers)
    build_opener(ProxyHandler({})).open(request).close()


if __name__ == "__main__":
    write(sys.argv[1], json.load(sys.stdin))
