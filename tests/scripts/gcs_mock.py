"""A mock of the Google Cloud Storage calls that Arrow makes. It prints its port on loopback.

Its replies follow the JSON API's reference. It has one bucket, `bucket`, and its caller has the role
that Ray's launcher gives, Storage Object Admin: any right to objects, and none to buckets.
`POST /fail` with a list of statuses has the next requests fail with them.

It runs in a process of its own, so that it can answer a client that holds the GIL.
"""

import contextlib
import email
import http.server
import itertools
import json
import urllib.parse

OBJECTS = {}
# Arrow tells a folder from a file by what it stores here.
METADATA = {}
GENERATIONS, COUNT = {}, itertools.count(1)
UPLOADS = []
FAILURES = []
# A page may hold fewer entries than were asked for.
PAGE = 5
ERRORS = {
    400: ("invalid", "Invalid argument."),
    403: ("forbidden", "The caller does not have access to the Google Cloud Storage resource."),
    404: ("notFound", "No such object."),
    412: ("conditionNotMet", "At least one of the pre-conditions you specified did not hold."),
    429: ("rateLimitExceeded", "The rate of change requests to the object is too high."),
    503: ("backendError", "We encountered an internal error. Please try again."),
}


def error(status, message=None):
    reason, usual = ERRORS[status]
    detail = {"domain": "global", "reason": reason, "message": message or usual}
    return status, {"error": {"code": status, "message": message or usual, "errors": [detail]}}, {}


def store(name, data):
    OBJECTS[name], GENERATIONS[name] = bytes(data), str(next(COUNT))


def about(name):
    known = {"kind": "storage#object", "bucket": "bucket", "name": name}
    known |= {"size": str(len(OBJECTS[name])), "generation": GENERATIONS[name]}
    return known | ({"metadata": METADATA[name]} if METADATA.get(name) else {})


def listing(prefix="", delimiter="", includeTrailingDelimiter="", pageToken="", **_):
    """Empty lists are left out."""
    entries = set()
    for name in [each for each in list(OBJECTS) if each.startswith(prefix)]:
        first, mark, rest = name.removeprefix(prefix).partition(delimiter or "\n")
        if mark:
            entries.add((prefix + first + mark, "prefixes"))
        if not mark or (not rest and includeTrailingDelimiter == "true"):
            entries.add((name, "items"))
    left = sorted(each for each in entries if each > tuple(json.loads(pageToken or "[]")))
    page = {"kind": "storage#objects"}
    for name, kind in left[:PAGE]:
        page.setdefault(kind, []).append(about(name) if kind == "items" else name)
    return page | ({"nextPageToken": json.dumps(left[PAGE - 1])} if left[PAGE:] else {})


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
        if parts == ["fail"]:
            FAILURES[:] = json.loads(body)
            status, reply, headers = 200, {}, {}
        elif FAILURES:
            status, reply, headers = error(FAILURES.pop(0))
        elif parts[0] == "storage" and len(parts) <= 4:
            status, reply, headers = error(403, "Permission 'storage.buckets.get' denied.")
        elif "b" in parts and parts[parts.index("b") + 1] != "bucket":
            status, reply, headers = error(404, "The specified bucket does not exist.")
        elif parts[0] == "upload":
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
            case "GET", ["o"]:
                return 200, listing(**query), {}
            case _, ["o", name, *_] if name not in OBJECTS:
                return error(404)
            case _, ["o", name] if query.get("generation") not in (None, GENERATIONS[name]):
                return error(404)
            case "GET", ["o", name] if query.get("alt") == "media":
                first, last = self.headers.get("Range", "=0-").partition("=")[2].split("-")
                return 200, OBJECTS[name][int(first) : int(last) + 1 if last else None], {}
            case "GET", ["o", name]:
                return 200, about(name), {}
            case "DELETE", ["o", name]:
                del OBJECTS[name]
                return 204, b"", {}
            case "POST", ["o", name, "rewriteTo", *_, target]:
                store(target, OBJECTS[name])
                return 200, {"done": True, "resource": about(target)}, {}
        return error(400)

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
            if query.get("ifGenerationMatch") == "0" and name in OBJECTS:
                return error(412)
            METADATA[name] = json.loads(head.get_payload()).get("metadata", {})
            data = content.get_payload(decode=True)
        store(name, data)
        return 200, about(name), {}

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    print(server.server_port, flush=True)
    server.serve_forever()
