"""A gateway in front of two simulated replicas, all on loopback.

The model `quick` answers at once. The model `stalling` sends one token and then
nothing, which leaves a test all the time it needs to break or cancel the stream.

Run as a program, it prints its details as JSON and lasts until its input closes.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

KEY = "test-key"
PATIENCE_SECONDS = 60
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
T = TypeVar("T")

CONFIG = """
server = {{ listen = "127.0.0.1:0", admin = "127.0.0.1:0" }}
shards.cpus = [{cpu}]
poller = {{ interval = "100ms", timeout = "10s" }}
usage.path = "usage"
batches.path = "batches"
log.level = "error"
pools.quick = {{ model = "quick", aliases = ["org/quick"], replicas = ["{quick}"] }}
pools.stalling = {{ model = "stalling", replicas = ["{stalling}"] }}
tenants.test = {{ key_sha256 = ["{digest}"], max_in_flight = 1 }}
"""


def eventually(check: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {check}")
        time.sleep(0.01)
    return value


def fetch(url: str) -> str:
    """The page at `url`, or nothing if it is not to be had."""
    try:
        with urllib.request.urlopen(url, timeout=PATIENCE_SECONDS) as reply:
            return reply.read().decode()
    except OSError:
        return ""


class Rig:
    """Its processes end when `cleanup` closes."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.journal = folder / "usage"
        _, quick = self.simulate("quick", pace="0")
        self.stalling, self.stalling_url = self.simulate("stalling", pace="1h")
        config = folder / "expediter.toml"
        config.write_text(
            CONFIG.format(
                cpu=min(os.sched_getaffinity(0)),
                quick=quick,
                stalling=self.stalling_url,
                digest=hashlib.sha256(KEY.encode()).hexdigest(),
            )
        )
        _, self.url = self.start("serve", "--config", str(config))
        eventually(lambda: fetch(f"{self.url}/readyz"))

    def simulate(self, model: str, pace: str) -> tuple[subprocess.Popen[str], str]:
        flags = ["--listen", "127.0.0.1:0", "--model", model, "--fixed-pace", pace]
        return self.start("sim", *flags)

    def start(self, *arguments: str) -> tuple[subprocess.Popen[str], str]:
        process = subprocess.Popen(
            [os.environ["EXPEDITER"], *arguments],
            env={"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        assert process.stdout
        return process, process.stdout.readline().split()[-1]

    def records(self) -> list[dict[str, Any]]:
        text = "".join(path.read_text() for path in self.journal.glob("*.jsonl"))
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def await_record(self, outcome: str) -> dict[str, Any]:
        def find() -> list[dict[str, Any]]:
            return [row for row in self.records() if row["outcome"] == outcome]

        return eventually(find)[0]


class RigTest(unittest.TestCase):
    """Gives each test a rig of its own, and the steps that every SDK goes through."""

    def setUp(self) -> None:
        cleanup = ExitStack()
        self.addCleanup(cleanup.close)
        self.rig = Rig(cleanup)

    def assert_billed(self, input_tokens: int, output_tokens: int) -> None:
        record = self.rig.await_record("completed")
        billed = record["input_tokens"], record["output_tokens"], record["estimated"]
        self.assertEqual(billed, (input_tokens, output_tokens, False))

    def assert_cancelled(self) -> None:
        self.rig.await_record("cancelled")

        def is_idle() -> bool:
            lines = fetch(f"{self.rig.stalling_url}/metrics").splitlines()
            running = (x for x in lines if x.startswith("vllm:num_requests_running"))
            return float(next(running).split()[-1]) == 0

        eventually(is_idle)

    def retried(self, call: Callable[[], T], free_the_slot: Callable[[], None]) -> T:
        """The result of a call that finds the tenant's only slot taken."""
        with ThreadPoolExecutor() as threads:
            result = threads.submit(call)
            self.assertEqual(self.rig.await_record("rejected")["status"], 429)
            free_the_slot()
            return result.result()


def main() -> None:
    with ExitStack() as cleanup:
        rig = Rig(cleanup)
        details = {"url": rig.url, "key": KEY, "journal": str(rig.journal)}
        print(json.dumps({**details, "stallingPid": rig.stalling.pid}), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
