"""Anthropic's Python SDK, given only a base URL and a key."""

import json
from typing import Any

import anthropic
from rig import KEY, SCHEMA, RigTest

MESSAGES: Any = [{"role": "user", "content": "Hello"}]
QUESTION: Any = {"model": "quick", "messages": MESSAGES}
ANSWER = " the river runs"


class Messages(RigTest):
    def setUp(self) -> None:
        super().setUp()
        self.client = anthropic.Anthropic(base_url=self.rig.url, api_key=KEY)
        self.addCleanup(self.client.close)

    def ask(self) -> str:
        return self.client.messages.create(**QUESTION, max_tokens=3).content[0].text

    def stall(self) -> anthropic.Stream[Any]:
        return self.client.messages.create(
            model="stalling", messages=MESSAGES, max_tokens=9, stream=True
        )

    def test_streaming_bills_the_prompt_that_count_tokens_counts(self) -> None:
        question = {**QUESTION, "system": "Be brief. " * 20}
        with self.client.messages.stream(**question, max_tokens=3) as stream:
            self.assertEqual("".join(stream.text_stream), ANSWER)
            usage = stream.get_final_message().usage
        prompt_tokens = self.client.messages.count_tokens(**question).input_tokens
        self.assertLess(usage.input_tokens, prompt_tokens)
        self.assert_billed(prompt_tokens, 3)

    def test_tool_call_deltas(self) -> None:
        with self.client.messages.stream(
            **QUESTION,
            max_tokens=100,
            tools=[{"name": "note", "input_schema": SCHEMA}],
            tool_choice={"type": "any"},
        ) as stream:
            deltas = [e.partial_json for e in stream if e.type == "input_json"]
            message = stream.get_final_message()
        [call] = message.content
        self.assertGreater(len(deltas), 2)
        self.assertEqual((message.stop_reason, call.name), ("tool_use", "note"))
        self.assertEqual(call.input, json.loads("".join(deltas)))

    def test_a_broken_stream_raises(self) -> None:
        stream = self.stall()
        self.rig.stalling.kill()
        with self.assertRaises(anthropic.APIStatusError) as raised:
            list(stream)
        self.assertEqual(raised.exception.body["error"]["type"], "api_error")

    def test_a_429_is_retried(self) -> None:
        self.assertEqual(self.retried(self.ask, self.stall().close), ANSWER)

    def test_closing_a_stream_cancels_it(self) -> None:
        self.stall().close()
        self.assert_cancelled()

    def test_a_refusal_has_its_class_and_request_id(self) -> None:
        with self.assertRaises(anthropic.NotFoundError) as raised:
            self.client.messages.create(model="x", messages=MESSAGES, max_tokens=1)
        record = self.rig.await_record("rejected")
        self.assertEqual(raised.exception.request_id, record["request_id"])
