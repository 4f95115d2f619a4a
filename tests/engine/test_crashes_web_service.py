"""The example service, killed and started again."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="hands a socket to the server")


@contextlib.contextmanager
def serving(folder):
    """A client of a new server process, which is killed at the end."""
    environment = {**os.environ, "DESK_STORE": str(folder / "desk.db"), "DESK_MODEL": ""}
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("a") as log:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/threads/", listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "examples.web_service:app", "--fd", str(fd)]
        root = Path(__file__).parents[2]
        server = subprocess.Popen(
            command, cwd=root, env=environment, pass_fds=[fd], stdout=log, stderr=log
        )
    try:
        with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
            yield client
    finally:
        server.kill()
        server.wait()


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    blocks = [block.split("\n") for block in response.text.strip().split("\n\n")]
    return [(name[len("event: ") :], json.loads(data[len("data: ") :])) for name, data in blocks]


def test_a_refund_is_paused_in_one_process_and_approved_once_in_the_next(tmp_path):
    order = "A-17\n\nevent: forged"
    with serving(tmp_path) as client:
        *words, (ending, _) = events(client.post("ada/messages", json={"text": "Hello"}))
        assert "".join(data["text"] for _, data in words) == "Which order shall I refund?"
        assert (len(words), ending) == (5, "completed")
        [(ending, data)] = events(client.post("ada/messages", json={"text": f"Refund {order}"}))
        [asked] = data["interrupts"]
        assert (ending, asked["tool"], asked["arguments"]) == ("paused", "refund", {"order": order})
    assert "Refunding" not in (tmp_path / "log").read_text()

    with serving(tmp_path) as client:
        approval = {"approve": [asked["id"]]}
        assert client.get("ada").json()["interrupts"] == [asked]
        assert client.post("ada/messages", json={"text": "Well?"}).status_code == 409
        assert client.post("ada/resume", json={"answer": {asked["id"]: 1}}).status_code == 422
        first, *_, (ending, data) = events(client.post("ada/resume", json=approval))
        assert first == ("tool", {"name": "refund", "status": "ok"})
        assert (ending, data["output"]) == ("completed", f"{order} is refunded.")
        assert client.post("ada/resume", json=approval).status_code == 409
        assert client.get("bob").status_code == 404

        [(_, data)] = events(client.post("bob/messages", json={"text": "Refund B-2"}))
        with client.stream("POST", "bob/resume", json={"approve": [data["interrupts"][0]["id"]]}):
            pass  # The client hangs up without reading.
        while (status := client.get("bob").json()["status"]) in ("paused", "interrupted"):
            pass
        assert status == "completed"
    log = (tmp_path / "log").read_text()
    assert (log.count("Refunding 'A-17"), log.count("Refunding 'B-2")) == (1, 1)
    assert "Traceback" not in log
