"""Compares a gateway's records with a real vLLM's own counters, route by route.

Usage: compare_counts.py EXPEDITER REPLICA_URL...

Nothing else may use the replicas meanwhile. Each gets the routes that suit its model.
Serve each model under its hub id, by which the gateway finds the tokenizer.
"""

import io
import json
import math
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
import wave
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

TEXT = "Tell me a very long story about the lighthouse keeper and the storm. " * 6
CHAT = {"messages": [{"role": "user", "content": TEXT}]}
PAIRS = {"query": "a cat", "documents": ["the dog barks", "cats purr"]}
RECORDING_SECONDS = 3
EVENTS_BEFORE_STOPPING = 12
# An engine runs on for a step or two after a hang-up, and nobody gets those tokens.
UNSEEN_TOKENS = 3


@dataclass
class Case:
    path: str
    fields: dict[str, Any] = field(default_factory=dict)
    stops: bool = False


def cases(kind: str) -> Iterator[Case]:
    if kind == "generate":
        for path, fields, limit in [
            ("/v1/chat/completions", {**CHAT, "ignore_eos": True}, "max_tokens"),
            ("/v1/completions", {"prompt": TEXT, "ignore_eos": True}, "max_tokens"),
            ("/v1/responses", {"input": TEXT, "ignore_eos": True}, "max_output_tokens"),
            ("/v1/messages", {**CHAT, "temperature": 0}, "max_tokens"),
        ]:
            yield Case(path, {**fields, limit: 8})
            yield Case(path, {**fields, limit: 8, "stream": True})
            yield Case(path, {**fields, limit: 400, "stream": True}, stops=True)
        # Each choice is a prefill of its own, since the prompt's logprobs need one.
        uncached = {"prompt": TEXT, "max_tokens": 1, "echo": True, "logprobs": 1}
        yield Case("/v1/completions", {**uncached, "n": 4})
        yield Case("/detokenize", {"tokens": [100, 200]})
    elif kind == "embed":
        yield Case("/v1/embeddings", {"input": ["a cat", "the dog barks"]})
        yield Case("/pooling", {"input": "a cat"})
    elif kind == "rerank":
        for path in ["/rerank", "/v1/rerank", "/v2/rerank"]:
            yield Case(path, PAIRS)
        for path in ["/score", "/v1/score"]:
            yield Case(path, {"text_1": "a cat", "text_2": PAIRS["documents"]})
        yield Case("/classify", {"input": "a cat"})
    elif kind == "transcribe":
        for path in ["/v1/audio/transcriptions", "/v1/audio/translations"]:
            fields = {"language": "en", "max_completion_tokens": 4}
            yield Case(path, fields)
            yield Case(path, {**fields, "response_format": "verbose_json"})
            yield Case(path, {**fields, "stream": "true"})


def form(fields: dict[str, Any]) -> bytes:
    recording = io.BytesIO()
    with wave.open(recording, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        for sample in range(16_000 * RECORDING_SECONDS):
            sound.writeframesraw(struct.pack("<h", int(8000 * math.sin(sample / 9))))
    parts = [(f'name="{name}"', str(value).encode()) for name, value in fields.items()]
    parts.append(('name="file"; filename="a.wav"', recording.getvalue()))
    start = "--part\r\nContent-Disposition: form-data; {}\r\n\r\n"
    body = b"".join(
        start.format(name).encode() + data + b"\r\n" for name, data in parts
    )
    return body + b"--part--\r\n"


def fetch(url: str, body: bytes | None = None, media_type: str = "") -> HTTPResponse:
    request = urllib.request.Request(url, body, {"Content-Type": media_type})
    reply: HTTPResponse = urllib.request.urlopen(request, timeout=120)
    return reply


def send(gateway: str, case: Case) -> None:
    if "audio" in case.path:
        body, media_type = form(case.fields), "multipart/form-data; boundary=part"
    else:
        body, media_type = json.dumps(case.fields).encode(), "application/json"
    with fetch(gateway + case.path, body, media_type) as reply:
        events = (line for line in reply if line.startswith(b"data:"))
        for number, _ in enumerate(events, 1):
            if case.stops and number == EVENTS_BEFORE_STOPPING:
                break


def counters(replica: str) -> list[int]:
    """The prompt and output tokens so far, once the engine has been idle for a moment."""
    time.sleep(0.7)
    lines = fetch(f"{replica}/metrics").read().decode().splitlines()
    return [
        sum(int(float(x.split()[-1])) for x in lines if x.startswith(f"vllm:{name}{{"))
        for name in ["prompt_tokens_total", "generation_tokens_total"]
    ]


def verdict(case: Case, record: dict[str, Any], prompt: int, output: int) -> str:
    if "audio" in case.path:
        return "seconds" if record["audio_seconds"] == RECORDING_SECONDS else "WRONG"
    unseen = output - record["output_tokens"]
    if (
        record["input_tokens"] != prompt
        or not 0 <= unseen <= UNSEEN_TOKENS * case.stops
    ):
        return "WRONG"
    return f"equal, but for {unseen} made after the hang-up" if unseen else "equal"


def compare(program: str, replica: str, folder: Path) -> bool:
    model = json.load(fetch(f"{replica}/v1/models"))["data"][0]["id"]
    (folder / "expediter.toml").write_text(
        'server = { listen = "127.0.0.1:0", admin = "127.0.0.1:0" }\n'
        'usage.path = "usage"\nlog.level = "error"\n'
        f"pools.real = {{ model = {json.dumps(model)}, replicas = [{replica!r}] }}\n"
    )
    command = [program, "serve", "--config", str(folder / "expediter.toml")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        gateway, is_right = process.stdout.readline().split()[-1], True
        try:
            time.sleep(3)
            kind = json.load(fetch(f"{gateway}/v1/models"))["data"][0]["kind"]
            after = counters(replica)
            for case in cases(kind):
                send(gateway, case)
                before, after = after, counters(replica)
                prompt, output = (new - old for old, new in zip(before, after))
                newest = max((folder / "usage").glob("*.jsonl"))
                record = json.loads(newest.read_text().splitlines()[-1])
                result = verdict(case, record, prompt, output)
                is_right &= result != "WRONG"
                print(
                    f"{case.path} {record['outcome']}: billed {record['input_tokens']}"
                    f" + {record['output_tokens']}, counted {prompt} + {output}: {result}"
                )
        finally:
            process.kill()
    return is_right


def main() -> int:
    program, *replicas = sys.argv[1:]
    results = []
    for replica in replicas:
        with tempfile.TemporaryDirectory() as folder:
            results.append(compare(program, replica, Path(folder)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
