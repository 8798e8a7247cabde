"""Runs cells in a real Jupyter kernel, and prints what came of each as JSON.

A cell that has the word INTERRUPT is interrupted once the kernel has a VM.
"""

import json
import sys
from queue import Empty

import psutil
from jupyter_client import KernelManager

from leaks import is_alive, vmms


def run_cell(manager, client, code):
    request, kernel = client.execute(code), manager.provisioner.pid
    outcome = {"stdout": "", "stderr": "", "error": None, "displays": 0}
    is_due = "INTERRUPT" in code
    while True:
        if is_due and vmms(kernel):
            manager.interrupt_kernel()
            is_due = False
        try:
            message = client.get_iopub_msg(timeout=0.2)
        except Empty:
            assert manager.is_alive()
            continue
        kind, content = message["msg_type"], message["content"]
        if message["parent_header"].get("msg_id") != request:
            continue
        if kind == "stream":
            outcome[content["name"]] += content["text"]
        elif kind == "error":
            outcome["error"] = f"{content['ename']}: {content['evalue']}"
        elif kind == "display_data":
            outcome["displays"] += 1
        elif kind == "status" and content["execution_state"] == "idle":
            children = psutil.Process(kernel).children(recursive=True)
            return outcome | {"children": sum(map(is_alive, children))}


def main():
    manager = KernelManager(transport="ipc")
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        print(json.dumps([run_cell(manager, client, code) for code in sys.argv[1:]]))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
