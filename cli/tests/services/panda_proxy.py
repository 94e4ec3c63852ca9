"""A fake of ethPandaOps' Panda proxy, before real or fake datasources on loopback.

panda_proxy.py KIND=NAME=PORT…
"""

import http.client
import itertools
import sys

from serving import serve

DATASOURCES = [argument.split("=") for argument in sys.argv[1:]]
OWN_HEADERS = {"authorization", "x-datasource", "host", "connection", "transfer-encoding", "content-length"}
REQUESTS = itertools.count(1)


def datasources():
    lists = {}
    for kind, name, _ in DATASOURCES:
        lists.setdefault(kind, []).append(name)
        lists.setdefault(f"{kind}_info", []).append(
            {"type": kind, "name": name, "description": f"Our {kind}"}
        )
    return lists


def answer(request):
    if request.headers["Authorization"] != "Bearer sesame":
        return 401, "invalid token"
    if next(REQUESTS) % 10 == 0:
        return 429, "rate limit exceeded", {"Retry-After": "1"}
    if request.route == "/datasources":
        return 200, datasources()
    _, kind, rest = request.path.split("/", 2)
    if "X-Datasource" not in request.headers:
        return 400, "missing X-Datasource header"
    ports = [port for *named, port in DATASOURCES if named == [kind, request.headers["X-Datasource"]]]
    if not ports:
        return 404, f"unknown datasource: {request.headers['X-Datasource']}"
    upstream = http.client.HTTPConnection("127.0.0.1", int(ports[0]))
    passed = {name: value for name, value in request.headers.items() if name.lower() not in OWN_HEADERS}
    upstream.request(request.command, f"/{rest}", request.body, passed)
    reply = upstream.getresponse()
    return reply.status, reply.read(), {n: v for n, v in reply.getheaders() if n.lower() not in OWN_HEADERS}


if __name__ == "__main__":
    serve(answer)
