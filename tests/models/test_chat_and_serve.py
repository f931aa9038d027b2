"""`npuc chat`, and OpenAI's client against a real `npuc serve` on the loopback address."""

import http.client
import io
import json
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import openai
import pytest
from byte_model import END, TEMPLATE, configure, write_byte_model
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models
from variants import drawn_tensors

import npuc as npu
from npuc.cli import main
from npuc.commands import model_options
from npuc.commands.server.replies import tool_calls
from npuc.commands.server.requests import MAX_BODY_BYTES
from npuc.models.generation import Generation
from npuc.models.scheduler import Job, QueueFull
from npuc.models.text_stream import TextStream

KEY, CONTEXT = "open-sesame", 250
HELLO = [{"role": "user", "content": "Hello"}]
# Of the byte model's tokens, only printable ASCII, so that text gives the same tokens again.
PLAIN = {"model": "small", "temperature": 0, "logit_bias": {str(n): -100 for n in range(94, 258)}}
TOOL = {"type": "function", "function": {"name": "now", "parameters": {}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_byte_model(tmp_path_factory.mktemp("model"))
    template = "{% if tools %}{{ tools[0].function.name }}{% endif %}" + TEMPLATE
    configure(folder, chat_template=template, eos_token="</s>")
    save_file(drawn_tensors(folder), folder / "model.safetensors")
    return folder


class Server:
    def __init__(self, process):
        self.process, self.said = process, ""
        while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+)/v1", self.said)):
            self.said += process.stderr.readline() or pytest.fail(self.said)
        self.port = int(found[1])
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=KEY, max_retries=0
        )

    def send(self, body=None, path="/v1/completions", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        data = json.dumps(PLAIN | body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST",
            path,
            data,
            {"Authorization": f"Bearer {KEY}"} | headers,
        )
        return connection

    def ask(self, *arguments, **settings):
        with closing(self.send(*arguments, **settings)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def wait_for(self, running, waiting=0):
        for _ in range(3000):
            if (found := self.ask(path="/health")[1]) == {"running": running, "waiting": waiting}:
                return
            time.sleep(0.01)
        pytest.fail(f"the server stays at {found}")

    def megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024


@pytest.fixture(scope="module")
def server(folder):
    flags = f"--port 0 --name small --api-key {KEY} --max-seq-len {CONTEXT} --queue 2 --device sim"
    command = [sys.executable, "-P", "-m", "npuc", "serve", folder, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]


def test_the_server(server, folder):
    """One test, so that parallel workers do not each start a server."""
    assert "running on the simulator" in server.said and "warning" not in server.said
    for check in (routes, chats, together, refusals, wear):
        check(server, folder)


def routes(server, folder):
    client, tokenizer = server.client, npu.models.Tokenizer(folder)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("small").id]
    model, bias = (
        npu.models.load(folder, max_seq_len=CONTEXT, sequences=4),
        dict.fromkeys(range(94, 258), -100),
    )
    text = tokenizer.decode(model.generate(tokenizer.encode("Once"), 6, logit_bias=bias))
    whole = client.completions.create(prompt="Once", max_tokens=6, logprobs=2, **PLAIN)
    (choice,) = whole.choices
    assert (choice.text, choice.finish_reason, whole.usage.total_tokens) == (text, "length", 11)
    assert choice.logprobs.tokens == list(text) and choice.logprobs.text_offset == list(range(6))
    *chunks, last = client.completions.create(
        prompt=["Once"],
        max_tokens=6,
        stop=text[3:5],
        stream=True,
        stream_options={"include_usage": True},
        **PLAIN,
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[3:5])]
    assert (chunks[-1].choices[0].finish_reason, last.usage.prompt_tokens) == ("stop", 5)
    ended = client.completions.create(model="small", prompt=[1, 2], logit_bias={str(END): 100})
    assert (ended.choices[0].text, ended.choices[0].finish_reason) == ("", "stop")
    drawn = [
        client.completions.create(model="small", prompt="a", seed=n).choices[0].text
        for n in (1, 1, -1)
    ]
    assert drawn[0] == drawn[1] != drawn[2]


def chats(server, folder):
    create = server.client.chat.completions.create
    first = create(messages=HELLO, max_tokens=5, logprobs=True, top_logprobs=3, **PLAIN)
    message, logprobs = first.choices[0].message, first.choices[0].logprobs.content
    assert [entry.token for entry in logprobs] == list(message.content)
    assert all(
        len(e.top_logprobs) == 3 and e.logprob <= e.top_logprobs[0].logprob < 0 for e in logprobs
    )
    more = [
        *HELLO,
        message.model_dump(),
        {"role": "user", "content": [{"type": "text", "text": "More"}]},
    ]
    second = create(messages=more, max_completion_tokens=4, **PLAIN)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    chunks = list(create(messages=more, max_tokens=4, stream=True, **PLAIN))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == second.choices[0].message.content
    with_tool = create(messages=HELLO, tools=[TOOL], max_tokens=1, **PLAIN)
    assert with_tool.usage.prompt_tokens == first.usage.prompt_tokens + len("now")


def together(server, folder):
    def answer(prompt):
        return (
            server.client.completions.create(prompt=prompt, max_tokens=12, **PLAIN).choices[0].text
        )

    prompts = ["one", "x" * 7, "x" * 6 + "y", "the fourth"]
    with ThreadPoolExecutor(4) as pool:
        at_once = list(pool.map(answer, prompts))
    assert at_once == list(map(answer, prompts))


def refusals(server, folder):
    chat, image = "/v1/chat/completions", [{"role": "user", "content": [{"type": "image_url"}]}]
    for status, message, body, settings in [
        (400, "Invalid JSON", "{", {}),
        (400, "the body", "[]", {}),
        (400, "prompt: Field required", {}, {}),
        (404, "no model 'large'", {"prompt": "a", "model": "large"}, {}),
        (400, "n: ", {"prompt": "a", "n": 2}, {}),
        (400, "mirostat: it is not supported", {"prompt": "a", "mirostat": 2}, {}),
        (400, "top_p must be", {"prompt": "a", "top_p": 7}, {}),
        (400, "logit_bias has 999", {"prompt": "a", "logit_bias": {"999": 1}}, {}),
        (400, "out of range", {"prompt": [999]}, {}),
        (400, f"and the context {CONTEXT}", {"prompt": "a" * CONTEXT}, {}),
        (400, "messages.0.content", {"messages": image}, {"path": chat}),
        (
            400,
            "response_format",
            {"messages": HELLO, "response_format": {"type": "json_object"}},
            {"path": chat},
        ),
        (404, "/v1/embeddings", {}, {"path": "/v1/embeddings"}),
        (413, "at most", "", {"Content-Length": str(MAX_BODY_BYTES + 1)}),
        (401, "API key", {"prompt": "a"}, {"Authorization": "Bearer é"}),
        (400, "Host header", {"prompt": "a"}, {"Host": "other.invalid"}),
        (403, "origin", {"prompt": "a"}, {"Origin": "http://other.invalid"}),
    ]:
        got, reply = server.ask(body, **settings)
        assert got == status and message in reply["error"]["message"], reply
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("large")
    held = [server.send({"prompt": "a", "max_tokens": CONTEXT, "stream": n > 2}) for n in range(6)]
    server.wait_for(running=4, waiting=2)
    assert server.ask({"prompt": "a"})[0] == 429
    for connection in held:
        connection.close()
    server.wait_for(running=0)


def wear(server, folder):
    def send(numbers):
        for n in numbers:
            if n % 4 == 0:
                assert server.ask("{" * n or "}")[0] == 400
            elif n % 4 == 1:
                server.send({"prompt": f"{n}", "max_tokens": 100, "stream": n % 8 == 1}).close()
            else:
                assert server.ask({"prompt": f"{n}", "max_tokens": 2})[0] == 200
        server.wait_for(running=0)

    send(range(40))
    before = server.megabytes()
    send(range(40, 200))
    assert server.megabytes() < before + 20


def test_the_scheduler_shares_steps_and_outlives_a_failure(folder, monkeypatch):
    model = npu.models.load(folder, max_seq_len=16, sequences=2).reference()
    engine, batches, go = model._pool.engine, [], threading.Event()
    decode = engine.decode

    def watched(spans):
        go.wait()
        batches.append(len(spans))
        if len(spans) == 2 and batches.count(2) == 2:
            raise npu.NpuError("the dispatch timed out")
        return decode(spans)

    def submitted(count):
        events = queue.Queue()
        scheduler.submit(
            Job(Generation(model.setup, [1, count], count, npu.models.Sampler(), ()), events.put)
        )
        return events

    monkeypatch.setattr(engine, "decode", watched)
    with closing(model.scheduler(most_waiting=1)) as scheduler:
        *failing, last = submitted(9), submitted(8), submitted(3)
        with pytest.raises(QueueFull):
            submitted(1)
        go.set()
        assert len(list(iter(last.get, None))) == 3
    assert all("timed out" in str(events.queue[-1]) for events in failing)
    assert not scheduler.running


def test_conversations_with_one_system_prompt_both_stay_cached(folder):
    model = npu.models.load(folder, max_seq_len=32, sequences=2).reference()

    def cached(prompt):
        generation, events = (
            Generation(model.setup, prompt, 1, npu.models.Sampler(), ()),
            queue.Queue(),
        )
        scheduler.submit(Job(generation, events.put))
        list(iter(events.get, None))
        return generation.cached

    first, second = [1] * 10 + [2, 2], [1] * 10 + [3, 3]
    with closing(model.scheduler(most_waiting=1)) as scheduler:
        found = [cached(prompt) for prompt in (first, second, [*first, 4], [*second, 4])]
    assert found[2:] == [12, 12]


@pytest.mark.parametrize(
    ("after", "tokens", "text"),
    [
        (["▁Hi", "<0x0A>"], ["<0xF0>", "<0x9F>", "▁ok", "▁ok"], "\ufffd\ufffd ok ok"),
        (["▁Hi", "<0xF0>"], ["▁ok"], " ok"),
    ],
)
def test_stray_bytes_spoil_only_themselves(after, tokens, text):
    ids = {name: n for n, name in enumerate(["▁Hi", "▁ok", "<0x0A>", "<0xF0>", "<0x9F>"])}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    stream = TextStream(tokenizer, [ids[name] for name in after], ())
    assert "".join(stream.add(ids[name]) for name in tokens) + stream.finish() == text


@pytest.mark.parametrize(
    ("text", "rest", "arguments"),
    [
        (
            'Well.\n<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call>',
            "Well.",
            ['{"a": 1}'],
        ),
        ('{"name": "now", "parameters": {}}', "", ["{}"]),
        ('<tool_call>{"name": "now", "arguments": {}}</tool_call> Wait.', "Wait.", ["{}"]),
        ('{"name": "other", "parameters": {}}', None, []),
        ("<tool_call>{", None, []),
        ("7", None, []),
    ],
)
def test_tool_calls_are_read_from_an_answer(text, rest, arguments):
    left, calls = tool_calls(text, {"now"})
    assert left == (text if rest is None else rest)
    assert [call["function"]["arguments"] for call in calls] == arguments


def test_a_chat_goes_on_after_ctrl_c_and_forgets_what_does_not_fit(folder, monkeypatch, capsys):
    lines, show, shown = (
        ["Hi", "again", "x" * 99, "y" * 20, "/reset", "Hi", "/exit", "no"],
        model_options.show,
        [],
    )

    def interrupting(piece):
        shown.append(piece)
        show(piece)
        if len(shown) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("npuc.commands.chat.show", interrupting)
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", str(folder), "--max-seq-len", "64", "--max-new-tokens", "4"]) == 0
    notes, answers = (
        capsys.readouterr().err,
        "".join(p if p != "\n" else "\0" for p in shown).split("\0"),
    )
    assert len(answers) == 5 and answers[3].startswith(answers[0]) and answers[3] != answers[0]
    for expected in ("running on the simulator", "--max-seq-len is 64", "messages are forgotten"):
        assert expected in notes
