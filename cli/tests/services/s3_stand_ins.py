"""What MinIO by itself cannot be for a test.

tls CERTIFICATE KEY PORT   passes TLS connections on to PORT
careless                   an empty store that accepts every write, whatever its condition
"""

import asyncio
import ssl
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def tls(certificate: str, key: str, port: str) -> None:
    async def forward(client: asyncio.StreamReader, answers: asyncio.StreamWriter) -> None:
        server, requests = await asyncio.open_connection("127.0.0.1", int(port))
        await asyncio.gather(copy(client, requests), copy(server, answers))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    front = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
    print("listening on", front.sockets[0].getsockname()[1], flush=True)
    await front.serve_forever()


class Careless(BaseHTTPRequestHandler):
    def answer(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        if "list-type" in self.path:
            self.answer(200, b"<ListBucketResult></ListBucketResult>")
        else:
            self.answer(404)

    def do_PUT(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200)

    def log_message(self, *_: object) -> None:
        pass


if sys.argv[1] == "tls":
    asyncio.run(tls(*sys.argv[2:]))
else:
    with ThreadingHTTPServer(("127.0.0.1", 0), Careless) as store:
        print("listening on", store.server_port, flush=True)
        store.serve_forever()
