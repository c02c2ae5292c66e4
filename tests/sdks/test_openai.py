"""OpenAI's Python SDK, given only a base URL and a key."""

import json
from typing import Any

import openai
from rig import KEY, SCHEMA, RigTest

MESSAGES: Any = [{"role": "user", "content": "Hello"}]
ANSWER = " the river runs"


class OpenAITest(RigTest):
    def setUp(self) -> None:
        super().setUp()
        self.client = openai.OpenAI(base_url=f"{self.rig.url}/v1", api_key=KEY)
        self.addCleanup(self.client.close)


class Scenarios:
    """What must hold for both of the generating APIs."""

    def test_a_broken_stream_raises(self: Any) -> None:
        stream = self.stall()
        self.rig.stalling.kill()
        with self.assertRaises(openai.APIError) as raised:
            list(stream)
        self.assertEqual(raised.exception.code, "replica_failed")

    def test_a_429_is_retried(self: Any) -> None:
        self.assertEqual(self.retried(self.ask, self.stall().close), ANSWER)

    def test_closing_a_stream_cancels_it(self: Any) -> None:
        self.stall().close()
        self.assert_cancelled()


class Chat(Scenarios, OpenAITest):
    def ask(self) -> str | None:
        answer = self.client.chat.completions.create(
            model="quick", messages=MESSAGES, max_tokens=3
        )
        return answer.choices[0].message.content

    def stall(self) -> openai.Stream[Any]:
        return self.client.chat.completions.create(
            model="stalling", messages=MESSAGES, stream=True
        )

    def test_streaming(self) -> None:
        *chunks, last = self.client.chat.completions.create(
            model="quick",
            messages=MESSAGES,
            max_tokens=3,
            stream=True,
            stream_options={"include_usage": True},
        )
        self.assertEqual("".join(c.choices[0].delta.content for c in chunks), ANSWER)
        self.assert_billed(last.usage.prompt_tokens, 3)

    def test_tool_call_deltas(self) -> None:
        function = {"name": "note", "parameters": SCHEMA}
        with self.client.chat.completions.stream(
            model="quick",
            messages=MESSAGES,
            tools=[{"type": "function", "function": function}],
            tool_choice="required",
        ) as stream:
            kind = "tool_calls.function.arguments.delta"
            deltas = [event.arguments_delta for event in stream if event.type == kind]
            [call] = stream.get_final_completion().choices[0].message.tool_calls
        self.assertGreater(len(deltas), 2)
        self.assertEqual(call.function.name, "note")
        self.assertIn(ANSWER, json.loads("".join(deltas))["text"])


class Responses(Scenarios, OpenAITest):
    def ask(self) -> str:
        create = self.client.responses.create
        return create(model="quick", input="Hello", max_output_tokens=3).output_text

    def stall(self) -> openai.Stream[Any]:
        return self.client.responses.create(model="stalling", input="Hi", stream=True)

    def test_streaming_to_the_limit(self) -> None:
        *events, last = self.client.responses.create(
            model="quick", input="Hello", max_output_tokens=3, stream=True
        )
        deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
        self.assertEqual(("".join(deltas), last.type), (ANSWER, "response.incomplete"))
        self.assert_billed(last.response.usage.input_tokens, 3)

    def test_tool_call_deltas(self) -> None:
        with self.client.responses.stream(
            model="quick",
            input="Hello",
            tools=[{"type": "function", "name": "note", "parameters": SCHEMA}],
            tool_choice="required",
        ) as stream:
            kind = "response.function_call_arguments.delta"
            deltas = [event.delta for event in stream if event.type == kind]
            [call] = stream.get_final_response().output
        self.assertGreater(len(deltas), 2)
        self.assertEqual((call.name, call.arguments), ("note", "".join(deltas)))
        self.assertIn(ANSWER, json.loads(call.arguments)["text"])

    def test_an_earlier_response_is_refused(self) -> None:
        with self.assertRaises(openai.BadRequestError) as raised:
            self.client.responses.create(
                model="quick", input="Hello", previous_response_id="resp_1"
            )
        record = self.rig.await_record("rejected")
        self.assertEqual(raised.exception.code, "state_not_supported")
        self.assertEqual(raised.exception.request_id, record["request_id"])


class Others(OpenAITest):
    def test_embeddings(self) -> None:
        answer = self.client.embeddings.create(model="quick", input="Hi", dimensions=8)
        length = sum(number**2 for number in answer.data[0].embedding)
        self.assertAlmostEqual(length, 1, places=5)
        self.assert_billed(answer.usage.prompt_tokens, 0)

    def test_models(self) -> None:
        self.assertIn("quick", [model.id for model in self.client.models.list()])
        self.assertEqual(self.client.models.retrieve("org/quick").id, "org/quick")
