"""Runs a command while a scripted model answers on loopback. Harbor's Python runs it."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

PORT = 8123


class Model(BaseHTTPRequestHandler):
    """It is done only once it has read the result of its command off the terminal."""

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        keys = "touch done && echo sum=$((6 * 7))\n"
        commands = [] if b"sum=42" in request else [{"keystrokes": keys, "duration": 1}]
        plan = {"analysis": "-", "plan": "-", "commands": commands, "task_complete": not commands}
        message = {"role": "assistant", "content": json.dumps(plan)}
        reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "scripted"}
        reply["choices"] = [{"index": 0, "finish_reason": "stop", "message": message}]
        reply["usage"] = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


if __name__ == "__main__":
    Thread(target=HTTPServer(("127.0.0.1", PORT), Model).serve_forever, daemon=True).start()
    sys.exit(subprocess.call(sys.argv[1:]))
