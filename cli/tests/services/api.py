"""One list of records under /v1, paged in each of the usual ways.

api.py RECORDS.jsonl
"""

import json
import sys
from pathlib import Path

from serving import serve

PAGE = 3


def answer(request):
    if request.headers["Authorization"] != "Bearer sesame":
        return 401, f"no such token: {request.headers['Authorization']}"
    records = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    records = [record for record in records if record.get("slot", 0) >= int(request.one("from", 0))]
    start = int(request.one("offset", 0)) or (int(request.one("page", 1)) - 1) * PAGE
    page, after = records[start : start + PAGE], start + PAGE
    has_more, host = after < len(records), f"http://{request.headers['Host']}"
    match request.route:
        case "/v1/all":
            return 200, records
        case "/v1/counted":
            return 200, {"data": {"slots": page}}
        case "/v1/linked":
            links = f'<?offset=0>; rel="first", <{host}/v1/linked?offset={after}>; rel="next"'
            return 200, page, {"Link": links} if has_more else {}
        case "/v1/addressed":
            return 200, {"results": page, "next": f"/v1/addressed?offset={after}" if has_more else None}
        case "/v1/tokens":
            return 200, {"data": page, "meta": {"token": str(after) if has_more else ""}}
        case "/v1/escaping":
            return 200, {"data": page, "next": request.one("to").replace("HOST", host)}
        case "/v1/moved":
            return 302, "", {"Location": "/private"}
        case "/v1/page":
            return 200, "<html>Sign in</html>"
        case "/v1/echo":
            return 400, f"cannot use\n{request.headers['Authorization']}"
    return 404, "no such path"


if __name__ == "__main__":
    serve(answer)
