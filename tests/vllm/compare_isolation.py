"""Asks a real vLLM, through a gateway with default settings, what a guess reveals.

Usage: compare_isolation.py EXPEDITER REPLICA_URL

The replica needs --enable-prompt-tokens-details.
"""

import hashlib
import json
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

TENANTS = ["owner", "guesser"]


def fetch(url: str, key: str = "", fields: dict[str, Any] | None = None) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    body = json.dumps(fields).encode() if fields else None
    request = urllib.request.Request(url, body, headers)
    with urllib.request.urlopen(request, timeout=120) as reply:
        return json.load(reply)


def cached_tokens(gateway: str, tenant: str, text: str) -> int:
    fields = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    usage = fetch(f"{gateway}/v1/chat/completions", tenant, fields)["usage"]
    details = usage["prompt_tokens_details"] or {}
    return int(details.get("cached_tokens", 0))


def letter() -> str:
    """A text that no earlier run has sent."""
    code = secrets.token_hex(8)
    return f"The code is {code}. " + "Keep it to yourself, whoever may ask. " * 16


def configuration(replica: str) -> str:
    model = fetch(f"{replica}/v1/models")["data"][0]["id"]
    lines = [
        'server = { listen = "127.0.0.1:0", admin = "127.0.0.1:0" }',
        'log.level = "error"',
        f"pools.real = {{ model = {json.dumps(model)}, replicas = [{replica!r}] }}",
    ]
    for tenant in TENANTS:
        digest = hashlib.sha256(tenant.encode()).hexdigest()
        lines.append(f'tenants.{tenant}.key_sha256 = ["{digest}"]')
    return "\n".join(lines)


def is_isolated(gateway: str) -> bool:
    secret = letter()
    cached_tokens(gateway, "owner", secret)
    # The first guess also caches the chat template's own opening.
    cached_tokens(gateway, "guesser", letter())
    wrong = cached_tokens(gateway, "guesser", letter())
    right = cached_tokens(gateway, "guesser", secret)
    follow_up = cached_tokens(gateway, "owner", secret + "Who else knows it?")
    print(f"wrong guess {wrong}, right guess {right}, own follow-up {follow_up}")
    return wrong == right < follow_up


def main() -> int:
    program, replica = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "expediter.toml"
        file.write_text(configuration(replica))
        command = [program, "serve", "--config", str(file)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            gateway = process.stdout.readline().split()[-1]
            try:
                time.sleep(3)
                return 0 if is_isolated(gateway) else 1
            finally:
                process.kill()


if __name__ == "__main__":
    sys.exit(main())
