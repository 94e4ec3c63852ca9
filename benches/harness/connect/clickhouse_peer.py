"""One job with clickhouse-connect's Arrow path. It prints a read's totals, and writes its time to a file."""

import sys
import time
from pathlib import Path

import clickhouse_connect
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

LATEST = 2
# As Weir does on loopback, where compressing only costs time.
PLAIN = {"output_format_arrow_compression_method": "none"}


def totals(rows: pa.Table) -> list[int]:
    lengths = [pc.sum(pc.binary_length(rows[name])).as_py() for name in ("call_id", "account", "model")]
    ids, tokens, cost = (pc.sum(rows[name]).as_py() for name in ("id", "tokens", "cost"))
    return [rows.num_rows, ids, pc.max(rows["event_time"]).value, *lengths, tokens, int(cost * 400000)]


def main(job: str, port: str) -> None:
    client = clickhouse_connect.get_client(host="127.0.0.1", port=int(port), compress=False)
    totals(client.query_arrow("SELECT * FROM source LIMIT 1", settings=PLAIN))
    pq.ParquetFile("rows.parquet").close()
    parts: list[list[int]] = []
    began = time.perf_counter()
    if job == "whole":
        parts = [totals(client.query_arrow("SELECT * FROM source", settings=PLAIN))]
    elif job == "stream":
        with client.query_arrow_stream("SELECT * FROM source", settings=PLAIN) as batches:
            parts = [totals(batch) for batch in batches]
    else:
        client.insert_arrow("target", pq.ParquetFile("rows.parquet").read(), settings={"async_insert": 0})
    Path("seconds").write_text(str(time.perf_counter() - began))
    print(*((max if n == LATEST else sum)(part) for n, part in enumerate(zip(*parts, strict=True))), sep=",")


if __name__ == "__main__":
    main(*sys.argv[1:])
