"""Sends chat to replicas that background work has filled, through real gateways.

Chat runs three times: alone, beside a flood in the `flex` tier, and beside the same
flood in its own tier. The defaults suit two replicas of `expediter sim`.
"""

import argparse
import hashlib
import json
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.request import urlopen

TIERS = {"chat": "chat", "flex": "flex", "equal": "chat"}
CHAT = "--workload chat --rate 4 --duration 60s"
FLOOD = "--workload fixed --rate 12 --output-tokens 3000 --unstreamed"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("expediter")
    parser.add_argument("replicas", nargs="+")
    parser.add_argument("--ttft", default="400ms")
    parser.add_argument("--tpot", default="50ms")
    parser.add_argument("--chat", default=CHAT, help="flags of `expediter loadgen`")
    parser.add_argument("--flood", default=FLOOD, help="likewise")
    parser.add_argument("--head-start", type=float, default=40, help="in seconds")
    parser.add_argument("--redis", help="with it, chat has a gateway of its own")
    return parser.parse_args()


def configuration(args: argparse.Namespace) -> str:
    with urlopen(f"{args.replicas[0]}/v1/models", timeout=10) as reply:
        model = json.load(reply)["data"][0]["id"]
    lines = [
        'server = { listen = "127.0.0.1:0", admin = "127.0.0.1:0" }',
        'log.level = "error"',
        f"pools.real = {{ model = {model!r}, replicas = {args.replicas!r} }}",
        f"tiers.chat = {{ priority = 10, ttft = {args.ttft!r}, tpot = {args.tpot!r} }}",
    ]
    if args.redis:
        lines.append(f"quota.redis = {args.redis!r}")
    for tenant, tier in TIERS.items():
        digest = hashlib.sha256(tenant.encode()).hexdigest()
        lines.append(
            f"tenants.{tenant} = {{ key_sha256 = {digest!r}, tier = {tier!r} }}"
        )
    return "\n".join(lines)


def start(stack: ExitStack, *command: str) -> subprocess.Popen[str]:
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def serve(stack: ExitStack, args: argparse.Namespace) -> str:
    file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "expediter.toml"
    file.write_text(configuration(args))
    process = start(stack, args.expediter, "serve", "--config", str(file))
    assert process.stdout
    return process.stdout.readline().split()[-1]


def report_of(process: subprocess.Popen[str]) -> Any:
    return json.loads(process.communicate()[0])


def measure(args: argparse.Namespace, flooder: str | None) -> str:
    """Each run has new gateways, so that none has learned from an earlier one."""
    with ExitStack() as stack:

        def load(url: str, tenant: str, flags: str) -> subprocess.Popen[str]:
            flags += f" --ttft {args.ttft} --tpot {args.tpot} --timeout 10m --json"
            command = [args.expediter, "loadgen", url, "--api-key", tenant]
            return start(stack, *command, *shlex.split(flags))

        first = serve(stack, args)
        second = serve(stack, args) if args.redis else first
        time.sleep(3)
        flood = None
        if flooder:
            flood = load(first, flooder, f"{args.flood} --duration 20m")
            time.sleep(args.head_start)
        chat = report_of(load(second, "chat", args.chat))
        result = (
            f"chat {chat['requests']}, TTFT {chat['ttft_ms']}, TPOT {chat['tpot_ms']}"
        )
        if flood:
            flood.send_signal(signal.SIGINT)
            result += f"; the flood {report_of(flood)['requests']}"
        return result


def main() -> None:
    args = arguments()
    print("Alone:", measure(args, None), flush=True)
    print("Beside flex:", measure(args, "flex"), flush=True)
    print("Beside its own tier:", measure(args, "equal"), flush=True)


if __name__ == "__main__":
    main()
