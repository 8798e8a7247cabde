"""An agent for tests. It runs each answer in a shell, and shortens old outputs in its history."""

import http.client
import json
import os
import subprocess

KEPT_WHOLE = 2


def ask(messages):
    address = os.environ["OPENAI_BASE_URL"].split("/")[2]
    connection = http.client.HTTPConnection(address, timeout=float(os.getenv("PATIENCE", "600")))
    connection.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}))
    return json.load(connection.getresponse())["choices"][0]["message"]["content"] or ""


def main():
    messages = [{"role": "user", "content": os.environ["ENVFARM_INSTRUCTION"]}]
    while (command := ask(messages)) != "done":
        print("$", command, flush=True)
        with open("/tmp/output", "w+", errors="replace") as output:
            subprocess.run(["bash", "-c", command.replace("\0", "")], stdout=output, stderr=output)
            output.seek(0)
            messages += [
                {"role": "assistant", "content": command},
                {"role": "user", "content": output.read().strip()},
            ]
        for old in messages[2::2][:-KEPT_WHOLE]:
            old["content"] = "(cut)"


if __name__ == "__main__":
    main()
