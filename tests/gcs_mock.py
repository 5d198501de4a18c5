"""A mock of the Google Cloud Storage calls that Arrow makes. It prints its port on loopback.

It runs in a process of its own, so that it can answer a client that holds the GIL.
"""

import contextlib
import email
import http.server
import json
import urllib.parse

OBJECTS = {}
# Arrow tells a folder from a file by what it stores here.
METADATA = {}
UPLOADS = []


def about(name):
    known = {"bucket": "bucket", "name": name, "size": len(OBJECTS[name]), "generation": 1}
    return {**known, "metadata": METADATA.get(name, {})}


def listing(prefix="", delimiter="", includeTrailingDelimiter="", **_):
    items, folders = [], set()
    for name in sorted(each for each in OBJECTS if each.startswith(prefix)):
        first, mark, rest = name.removeprefix(prefix).partition(delimiter or "\n")
        if mark:
            folders.add(prefix + first + mark)
        if not mark or (not rest and includeTrailingDelimiter == "true"):
            items.append(about(name))
    return {"items": items, "prefixes": sorted(folders)}


class Bucket(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Arrow drops a download when it seeks.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        parts = [urllib.parse.unquote(each) for each in url.path.split("/")[1:]]
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if parts[0] == "upload":
            status, reply, headers = self.upload(query, body)
        else:
            status, reply, headers = self.answer(parts[4:], query)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(reply)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, parts, query):
        """`parts` are those of the path, after the bucket's name."""
        match self.command, parts:
            case "GET", []:
                return 200, {"name": "bucket"}, {}
            case "GET", ["o"]:
                return 200, listing(**query), {}
            case _, ["o", name, *_] if name not in OBJECTS:
                return 404, {}, {}
            case "GET", ["o", name] if query.get("alt") == "media":
                first, last = self.headers.get("Range", "=0-").partition("=")[2].split("-")
                return 200, OBJECTS[name][int(first) : int(last) + 1 if last else None], {}
            case "GET", ["o", name]:
                return 200, about(name), {}
            case "DELETE", ["o", name]:
                del OBJECTS[name]
                return 204, b"", {}
            case "POST", ["o", name, "rewriteTo", *_, target]:
                OBJECTS[target] = OBJECTS[name]
                return 200, {"done": True, "resource": about(target)}, {}
        return 400, {}, {}

    def upload(self, query, body):
        if query.get("uploadType") == "resumable":
            UPLOADS.append((query.get("name") or json.loads(body)["name"], bytearray()))
            session = f"http://{self.headers['Host']}/upload?id={len(UPLOADS) - 1}"
            return 200, {}, {"Location": session}
        if "id" in query:
            name, data = UPLOADS[int(query["id"])]
            data += body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        else:
            kind = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            head, content = email.message_from_bytes(kind + body).get_payload()
            name = query["name"]
            METADATA[name] = json.loads(head.get_payload()).get("metadata", {})
            data = content.get_payload(decode=True)
        OBJECTS[name] = bytes(data)
        return 200, about(name), {}

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    print(server.server_port, flush=True)
    server.serve_forever()
