"""What the small fakes share: one handler function, served on a free loopback port."""

import json
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def serve(answer, tls=None):
    """`answer(request)` returns (status, body) or (status, body, headers)."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            url = urllib.parse.urlsplit(self.path)
            self.route, self.query = url.path, urllib.parse.parse_qs(url.query)
            self.body = self.read_body()
            status, body, *headers = answer(self)
            if not isinstance(body, (str, bytes)):
                body = json.dumps(body, indent=1)
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in {"Content-Type": "text/plain", **dict(*headers)}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def read_body(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            more = "Transfer-Encoding" in self.headers
            while more:
                more = int(self.rfile.readline(), 16)
                body += self.rfile.read(more + 2)[:-2]
            return body

        def one(self, name, default=None):
            return self.query.get(name, [default])[0]

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    print(f"listening on {server.server_port}", flush=True)
    server.serve_forever()
