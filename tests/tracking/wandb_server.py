"""A stand-in on loopback for as much of W&B's API as a run uses. It keeps what it is sent."""

import base64
import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 3
AUTHORIZATION = "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.lines, self.runs = [], [], {}
        self.upload_status = 200

    @property
    def history(self):
        return [json.loads(line) for line in self.lines]

    def graphql(self, query, variables):
        if "upsertBucket" in query:
            run = self.runs.setdefault(variables.get("name") or variables["id"], {})
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"name": run["project"], "entity": {"name": run.get("entity", "me")}}
            bucket = {"id": run["name"], "name": run["name"], "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if "RunResumeStatus" in query:
            return {"model": {"bucket": self._resumed(variables["name"])}}
        if "viewer" in query:
            return {"viewer": {"id": "me", "entity": "me", "username": "me"}}
        if "createRunFiles" in query:
            files = [{"name": n, "uploadUrl": f"{self.url}/upload/{n}"} for n in variables["files"]]
            return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}
        return {}

    def _resumed(self, name):
        if name not in self.runs:
            return None
        return {
            "id": name,
            "name": name,
            "config": self.runs[name]["config"],
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": "{}",
            "historyTail": json.dumps(self.lines[-1:]),
            "historyLineCount": len(self.lines),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }

    def stream(self, files):
        if chunk := files.get("wandb-history.jsonl"):
            start = chunk["offset"]
            self.lines[start : start + len(chunk["content"])] = chunk["content"]
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._read()
        if self.headers["Authorization"] != AUTHORIZATION:
            return self._reply(401, {"errors": [{"message": "user is not logged in"}]})
        request = json.loads(body)
        if self.path == "/graphql":
            data = self.server.graphql(request["query"], request.get("variables"))
            return self._reply(200, {"data": data})
        if self.server.upload_status != 200:
            return self._reply(self.server.upload_status, {})
        return self._reply(200, self.server.stream(request.get("files") or {}))

    def do_PUT(self):
        self._read()
        self._reply(200, {})

    do_GET = do_CONNECT = do_PUT

    def _read(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.requests.append((self.path, body))
        return body

    def _reply(self, status, value):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
