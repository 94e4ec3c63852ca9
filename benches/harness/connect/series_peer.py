"""Prometheus and Loki through `requests` into pandas, as an analyst would write it.

    series_peer.py prometheus|loki URL START END

Times are seconds. It prints the seconds that the work took after the imports, then its totals as CSV.
"""

import sys
import time

import numpy as np
import pandas as pd
import requests

MOST_POINTS = 11_000
PAGE_ENTRIES = 5_000


def prometheus(session: requests.Session, url: str, start: int, end: int) -> pd.DataFrame:
    times: list[int] = []
    values: list[str] = []
    jobs: list[str] = []
    for first in range(start, end + 1, MOST_POINTS):
        last = min(first + MOST_POINTS - 1, end)
        form = {"query": "load", "start": str(first), "end": str(last), "step": "1"}
        reply = session.get(f"{url}/api/v1/query_range", params=form)
        reply.raise_for_status()
        for series in reply.json()["data"]["result"]:
            times += [point[0] for point in series["values"]]
            values += [point[1] for point in series["values"]]
            jobs += [series["metric"]["job"]] * len(series["values"])
    points = pd.DataFrame({"time": np.array(times), "value": np.array(values, dtype=float), "job": jobs})
    points["time"] = pd.to_datetime(points["time"], unit="s", utc=True)
    return points.groupby("job").agg(rows=("value", "size"), total=("value", "sum"), last=("time", "max"))


def loki(session: requests.Session, url: str, start: int, end: int) -> pd.DataFrame:
    session.headers["X-Loki-Response-Encoding-Flags"] = "categorize-labels"
    rows, start, end = [], start * 10**9, end * 10**9
    while start < end:
        form = {"query": '{job=~".+"}', "start": str(start), "end": str(end), "limit": str(PAGE_ENTRIES)}
        reply = session.get(f"{url}/loki/api/v1/query_range", params=form | {"direction": "forward"})
        reply.raise_for_status()
        page = [
            (int(at), line, stream["stream"]["job"], own["structuredMetadata"]["trace_id"])
            for stream in reply.json()["data"]["result"]
            for at, line, own in stream["values"]
        ]
        start = max(row[0] for row in page) if len(page) == PAGE_ENTRIES else end
        rows += [row for row in page if row[0] < start]
    entries = pd.DataFrame(rows, columns=["time", "line", "job", "trace_id"])
    entries["time"] = pd.to_datetime(entries["time"], unit="ns", utc=True)
    entries["length"] = entries["line"].str.len() + entries["trace_id"].str.len()
    return entries.groupby("job").agg(rows=("line", "size"), total=("length", "sum"), last=("time", "max"))


if __name__ == "__main__":
    service, address, *bounds = sys.argv[1:]
    with requests.Session() as client:
        client.trust_env = False
        # Weir does not ask for compression on loopback either.
        client.headers["Accept-Encoding"] = "identity"
        began = time.perf_counter()
        totals = {"prometheus": prometheus, "loki": loki}[service](client, address, *map(int, bounds))
        print(time.perf_counter() - began)
    totals.to_csv(sys.stdout)
