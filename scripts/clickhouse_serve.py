#!/usr/bin/env python3
"""ClickHouse's HTTP interface over the real engine (chdb-core), on loopback. For tests only.

    python clickhouse_serve.py DATA_DIR [PORT]     # PORT 0 picks one; the URL is printed when ready

Not a full server: no auth, roles, sessions or Keeper; bodies are buffered; replies are uncompressed.
"""

import json
import os
import re
import signal
import struct
import sys
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from chdb import _chdb

NOT_SETTINGS = {
    "query", "database", "default_format", "decompress", "user", "password", "query_id",
    "quota_key", "buffer_size", "wait_end_of_query",
}  # fmt: skip
# Any other code gets a 500.
STATUS = {
    **dict.fromkeys((6, 26, 27, 36, 53, 62, 72, 117), 400),
    **dict.fromkeys((46, 47, 50, 56, 60, 73, 81, 115), 404),
    48: 501,
}
INSERT = re.compile(
    rb"\s*(INSERT\s+INTO\s(?:'(?:\\.|[^'\\])*'|[^'])*?)\s+FORMAT\s+(\w+)[ \t]*\r?\n?",
    re.IGNORECASE | re.DOTALL,
)
DATA = os.path.abspath(sys.argv[1])


def unlz4(data: bytes) -> bytes:
    """Decodes a decompress=1 body: 16-byte checksum (not verified), method, two sizes, LZ4 block."""
    out, at = bytearray(), 0

    def length(count: int) -> int:
        nonlocal at
        more = count == 15
        while more:
            count, more, at = count + data[at], data[at] == 255, at + 1
        return count

    while at < len(data):
        method, size = struct.unpack_from("<BI", data, at + 16)
        if method != 0x82:
            raise RuntimeError("Code: 48. DB::Exception: only LZ4 bodies are supported.")
        end, at = at + 16 + size, at + 25
        while at < end:
            token, at = data[at], at + 1
            count = length(token >> 4)
            out += data[at : at + count]
            at += count
            if at < end:
                back, at = data[at] | data[at + 1] << 8, at + 2
                count = length(token & 15) + 4
                out += (out[len(out) - back : len(out) - back + count] * (count // back + 1))[:count]
    return bytes(out)


def execute(args: dict[str, str], body: bytes, readonly: bool) -> Any:
    text = b"\n".join(filter(None, (args.get("query", "").encode(), body)))
    connection = _chdb.connect(DATA)  # one for each request, so that settings never leak
    try:
        settings = {"implicit_select": "0", **{k: v for k, v in args.items() if k not in NOT_SETTINGS}}
        for name, value in {**settings, **({"readonly": "2"} if readonly else {})}.items():
            escaped = value.replace("\\", "\\\\").replace("'", "\\'")
            connection.query(f"SET `{name}` = '{escaped}'")
        connection.query(f"USE `{args.get('database', 'default')}`")
        insert = INSERT.match(text)
        if not insert or re.search(rb"\bSELECT\b", insert[1], re.IGNORECASE):
            if connection.classify_query(text.decode())["statement_count"] > 1:
                raise RuntimeError("Code: 62. DB::Exception: Multi-statements are not allowed.")
            return connection.query(text.decode(), args.get("default_format", "TabSeparated"))
        stream = connection.send_insert(insert[1].decode(), insert[2].decode())
        connection.insert_append(stream, text[insert.end() :])
        return connection.insert_done(stream)
    finally:
        connection.close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def exactly(self, count: int) -> bytes:
        """Raises on a cut-off body, so that an aborted request writes nothing."""
        if len(data := self.rfile.read(count)) != count:
            raise ValueError("cut off")
        return data

    def body(self) -> bytes:
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while count := int(self.rfile.readline().split(b";")[0], 16):
            chunks.append(self.exactly(count + 2)[:-2])
        self.exactly(2)
        return b"".join(chunks)

    def reply(self, status: int, data: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self) -> None:
        args = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        try:
            body = self.body()
        except (ValueError, OSError):
            self.close_connection = True
            return
        if not body and "query" not in args:
            return self.reply(200, b"Ok.\n", {})
        try:
            if (kind := self.headers.get("Content-Type", "")).startswith("multipart/form-data"):
                form: Any = BytesParser().parsebytes(f"Content-Type: {kind}\r\n\r\n".encode() + body)
                for part in form.get_payload():
                    name = part.get_param("name", header="content-disposition")
                    args[name] = part.get_payload(decode=True).decode()
                body = b""
            plain = unlz4(body) if args.get("decompress") == "1" else body
            result = execute(args, plain, self.command == "GET")
        except Exception as error:  # noqa: BLE001 (whatever the engine raises is the client's answer)
            code = int(found[1]) if (found := re.search(r"Code: (\d+)", str(error))) else 1001
            headers = {"X-ClickHouse-Exception-Code": str(code)}
            return self.reply(STATUS.get(code, 500), f"{error}\n".encode(), headers)
        summary = {"read_rows": str(result.storage_rows_read()), "written_rows": str(result.rows_written())}
        self.reply(200, result.bytes(), {"X-ClickHouse-Summary": json.dumps(summary)})

    do_GET = do_POST


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Tests kill their clients, so a broken connection is no news."""


def main() -> None:
    os.makedirs(DATA, exist_ok=True)
    with open(f"{DATA}/serve.xml", "w") as config:  # with a pool of 2, a DELETE over 10 parts takes a second
        config.write("<clickhouse><background_pool_size>16</background_pool_size></clickhouse>")
    engine = _chdb.connect(f"{DATA}?config-file={DATA}/serve.xml")  # keeps background merges alive
    server = Server(("127.0.0.1", int(sys.argv[2]) if len(sys.argv) > 2 else 8123), Handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
    engine.close()


if __name__ == "__main__":
    main()
