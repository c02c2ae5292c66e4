"""The Batch API through OpenAI's Python SDK, which checks each reply's shape."""

import json

import openai
from rig import KEY, RigTest, eventually


def line(custom_id: str, max_tokens: int) -> str:
    messages = [{"role": "user", "content": "Hello"}]
    body = {"model": "quick", "messages": messages, "max_tokens": max_tokens}
    request = {"method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps({"custom_id": custom_id, **request}) + "\n"


class Batches(RigTest):
    def test_a_batch_goes_from_upload_to_results(self) -> None:
        client = openai.OpenAI(
            base_url=f"{self.rig.url}/v1", api_key=KEY, _strict_response_validation=True
        )
        self.addCleanup(client.close)
        upload = client.files.create(
            file=("input.jsonl", (line("good", 3) + line("bad", 0)).encode()),
            purpose="batch",
            expires_after={"anchor": "created_at", "seconds": 3600},
        )
        self.assertEqual(upload.expires_at, upload.created_at + 3600)
        batch = client.batches.create(
            input_file_id=upload.id,
            endpoint="/v1/chat/completions",
            completion_window="24h",
            metadata={"job": "test"},
        )
        eventually(lambda: client.batches.retrieve(batch.id).status == "completed")

        [batch] = client.batches.list()
        assert batch.output_file_id and batch.error_file_id and batch.usage
        output = json.loads(client.files.content(batch.output_file_id).text)
        message = output["response"]["body"]["choices"][0]["message"]
        self.assertEqual(output["custom_id"], "good")
        self.assertEqual(message["content"], " the river runs")
        error = json.loads(client.files.content(batch.error_file_id).text)
        self.assertEqual(error["custom_id"], "bad")
        self.assertEqual(error["response"]["status_code"], 400)
        self.assert_billed(batch.usage.input_tokens, batch.usage.output_tokens)
        with self.assertRaises(openai.ConflictError):
            client.batches.cancel(batch.id)

        # The SDK turns the pages, while each loses the file that it ended on.
        deleted = [client.files.delete(file.id) for file in client.files.list(limit=1)]
        self.assertEqual([file.deleted for file in deleted], [True] * 3)
        with self.assertRaises(openai.NotFoundError):
            client.files.retrieve(upload.id)
