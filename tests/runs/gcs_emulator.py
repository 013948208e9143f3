"""An in-memory server for the part of the GCS JSON API that gcsfs and TensorStore use.

The clients read their endpoints and credentials once per process, some of them at import, so each
test runs in a new process that is configured before it imports any of them.
"""

import http.server
import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

BUCKET = "bucket"
FORBIDDEN_BUCKET = "forbidden"


class Emulator(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects = {}  # name: (generation, data)
        self.write_log = []  # (name, time)
        self.unexpected_requests = []
        self.lock = threading.RLock()
        self._generations = itertools.count(1)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # gcsfs cancels redundant requests
            super().handle_error(request, client_address)

    def write_object(self, name, data):
        with self.lock:
            self.objects[name] = next(self._generations), data
            self.write_log.append((name, time.monotonic()))

    def describe_object(self, name):
        generation, data = self.objects[name]
        timestamp = "2020-01-01T00:00:00.000Z"
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "timeCreated": timestamp,
            "updated": timestamp,
        }

    def list_objects(self, prefix="", delimiter="", startOffset="", endOffset="", **_):
        items, prefixes = [], set()
        for name in sorted(self.objects):
            is_in_range = startOffset <= name and (not endOffset or name < endOffset)
            if name.startswith(prefix) and is_in_range:
                head, separator, _ = name.removeprefix(prefix).partition("/")
                if delimiter and separator:
                    prefixes.add(f"{prefix}{head}/")
                else:
                    items.append(self.describe_object(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}


class RequestHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send_content(self, status, content=b"", headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            response = self.route_request(body)
        self.send_content(*response)

    do_GET = do_POST = do_DELETE = do_CONNECT = handle_request

    def route_request(self, body):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        pattern = r"(/upload|/download)?/storage/v1/b/([^/]+)(?:/o/?([^/]*)(?:/moveTo/o/(.*))?)?"
        if url.netloc or not (match := re.fullmatch(pattern, url.path)):
            server.unexpected_requests.append(self.requestline)
            return (403,)
        service, bucket, name, new_name = (urllib.parse.unquote(x or "") for x in match.groups())
        if bucket != BUCKET:
            return (401 if bucket == FORBIDDEN_BUCKET else 404,)
        if query.get("uploadType") == "multipart":
            parts = re.fullmatch(rb"--\w+\n.*?\n\n(.*?)\n--.*?\n\n(.*)\n--\w+--", body, re.DOTALL)
            query["name"], body = json.loads(parts[1])["name"], parts[2]
        if not (name := name or query.get("name")):
            return 200, server.list_objects(**query)
        generation, data = server.objects.get(name, (0, b""))
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return (412,)
        if query.get("uploadType") == "resumable":
            location = f"http://{server.address}{self.path.replace('=resumable', '=media')}"
            return 200, b"", {"Location": location}
        if service == "/upload":
            server.write_object(name, body)
            return 200, server.describe_object(name)
        if not generation:
            return (404,)
        if self.command == "DELETE":
            del server.objects[name]
            return (204,)
        if new_name:
            server.write_object(new_name, data)
            del server.objects[name]
            return 200, server.describe_object(new_name)
        if query.get("alt") != "media":
            return 200, server.describe_object(name)
        headers = {"x-goog-generation": generation}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(byte_range[1]), min(int(byte_range[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return (206, data[start:stop], headers) if start < stop else (416,)
        return 200, data, headers


def configure_clients(address):
    """Direct every endpoint to `address`, and disable every search for credentials."""
    for name in list(os.environ):
        if re.match(r"(GOOGLE|GCE|GCSFS|FSSPEC|TENSORSTORE)_|.*_PROXY$", name.upper()):
            del os.environ[name]
    url, missing_path = f"http://{address}", str(Path("missing").resolve())
    os.environ |= {
        # gcsfs
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "FSSPEC_CONFIG_DIR": missing_path,
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it queries the bucket type over gRPC
        "EPATH_USE_TF": "0",
        # TensorStore
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",  # else Orbax queries the bucket type over gRPC
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulator",
        # google-auth
        "GOOGLE_APPLICATION_CREDENTIALS": missing_path,
        "CLOUDSDK_CONFIG": missing_path,
        "NO_GCE_CHECK": "true",
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        # A request for any other host reaches the emulator as a proxy, and fails the test.
        **dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), url),
        "no_proxy": "127.0.0.1",
    }


def run_with_emulator(function):
    """Return a test that calls `function(emulator)` in a new process, in an empty directory."""

    def run_test(tmp_path):
        command = [sys.executable, __file__, function.__code__.co_filename, function.__name__]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        subprocess.run(command, cwd=tmp_path, env=environment, timeout=600, check=True)
        assert not list(tmp_path.glob("gs:*"))

    run_test.function = function
    return run_test


if __name__ == "__main__":
    emulator = Emulator()
    threading.Thread(target=emulator.serve_forever, daemon=True).start()
    configure_clients(emulator.address)
    runpy.run_path(sys.argv[1])[sys.argv[2]].function(emulator)
    assert not emulator.unexpected_requests, emulator.unexpected_requests
