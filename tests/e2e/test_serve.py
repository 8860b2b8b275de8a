"""The default `eyrie serve`, on real SmolVLM, as its users meet it.

The tests share one cluster, and the last of them stops it.
"""

import asyncio
import base64
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import starmap
from pathlib import Path

import httpx2
import openai
import psutil
import pytest
from PIL import Image

import eyrie
from eyrie.actors.plan import PAGE_SIZE
from eyrie.cluster.settings import DEFAULT_MODEL
from eyrie.deploy.media.urls import to_data_url
from tests.kit import anthropic_sdk, responses_sdk, sdk, tiny
from tests.kit.dashboard import dashboard_metrics
from tests.kit.marks import slow
from tests.kit.pdfs import pdf_of, text_page
from tests.kit.real import CAT, PROMPTS, real_oracle, slideshow
from tests.kit.rig import chat, message
from tests.kit.server import EYRIE, KEY, PHOTOS, Server, is_alive, wait_until

pytestmark = [pytest.mark.real, pytest.mark.ray]
CHAT, FLAGS = "/v1/chat/completions", ["--max-num-seqs", "2", "--max-waiting-requests", "16"]
BIRD = sdk.Bird.model_json_schema()
DIRECTLY = {"trust_env": False, "timeout": 120}
ENDLESS = {"max_tokens": 5000, "ignore_eos": True}
EXAMPLES = Path(__file__).parents[2] / "examples"
HELD = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "encoder_cache_pins"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), *FLAGS) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def wait_until_idle(server):
    wait_until(lambda: not any(map(server.metrics().get, HELD)), seconds=60)


def post_chat(server, body):
    headers = {"Authorization": f"Bearer {KEY}"}
    return httpx2.post(server.url + CHAT, json=body, headers=headers, **DIRECTLY)


def test_four_actors_run_in_four_processes(server):
    workers = server.workers()
    assert [(worker["role"], worker["layers"]) for worker in workers] == [
        ("encoder", None),
        ("stage", [0, 19]),
        ("stage", [19, 30]),
        ("drafter", None),
    ]
    assert len({worker["pid"] for worker in workers} & {p.pid for p in server.processes()}) == 4
    assert [link["transport"] for link in server.replicas()[0]["links"]] == ["socket"] * 3
    assert "one 512-pixel tile" in server.log
    assert f"{server.url}/\n" in server.log
    assert f"eyrie chat --url {server.url}" in server.log
    assert "Traceback" not in server.log


def test_openai_and_a_second_process_stream_transformers_description(server):
    question = "Describe this image in detail."
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
    chunks = api.chat.completions.create(
        model=api.models.list().data[0].id, stream=True, **chat(CAT, question, max_tokens=96)
    )
    deltas = [chunk.choices[0].delta.content for chunk in chunks]
    oracle = real_oracle()
    assert "".join(deltas) == oracle.processor.decode(oracle.greedy((CAT, question), 96)[0])
    assert len(deltas) > 5

    program = f"""
import eyrie
client = eyrie.Client.connect(port={server.port})
photo = {str(PHOTOS / "cat.jpg")!r}
for piece in client.stream({question!r}, images=[photo], temperature=0, max_tokens=96):
    print(piece.text, end="")
"""
    second = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (second.stdout, second.stderr) == ("".join(deltas), "")


def test_the_handle_gives_transformers_tokens_with_drafts_accepted(server, client):
    before = server.metrics()["spec_decode_num_accepted_tokens_total"]
    for parts in PROMPTS * 2:
        reply = client.chat([message(*parts)], temperature=0, max_tokens=32)
        real_oracle().assert_greedy(parts, 32, reply.token_ids)
    assert server.metrics()["spec_decode_num_accepted_tokens_total"] > before + 30


def test_the_client_takes_images_paths_and_bytes_sync_and_async(client):
    path, options = PHOTOS / "cat.jpg", {"temperature": 0.7, "seed": 1, "max_tokens": 12}

    async def ask_all():
        forms = [path, str(path), Image.open(path), to_data_url(CAT)]
        return await asyncio.gather(*(client.achat("Hm?", images=[f], **options) for f in forms))

    expected = client.chat("Hm?", images=[CAT], **options).text
    assert [reply.text for reply in asyncio.run(ask_all())] == [expected] * 4


def test_the_sdk_creates_streams_and_parses_with_drafts_accepted(server):
    api = sdk.connect(server.url, KEY)
    ask = {"model": DEFAULT_MODEL, "messages": [message(CAT, "List the birds.")], "seed": 3}
    parsed = sdk.created_and_streamed(api, **ask, n=2, logprobs=True, response_format=sdk.Sighting)
    assert [type(choice.message.parsed) for choice in parsed.choices] == [sdk.Sighting] * 2
    assert parsed.usage.completion_tokens_details.accepted_prediction_tokens > 0

    called = sdk.created_and_streamed(
        api, **ask, tools=[sdk.SIGHTING], tool_choice="required", parallel_tool_calls=False
    )
    (call,) = called.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, sdk.Sighting)


def transformers_answer(*parts):
    tokens, _ = real_oracle().greedy(parts, 96)
    return real_oracle().processor.decode(tokens[:16])


def test_the_responses_api_gives_transformers_description_and_a_call(server):
    api, question = responses_sdk.connect(server.url, KEY), "Describe this image in detail."
    image = {"type": "input_image", "image_url": to_data_url(CAT), "detail": "auto"}
    content = [image, {"type": "input_text", "text": question}]
    ask = {
        "model": DEFAULT_MODEL,
        "input": [{"role": "user", "content": content}],
        "temperature": 0,
    }
    described = responses_sdk.created_and_streamed(api, ask | {"max_output_tokens": 16})
    assert described.output_text == transformers_answer(CAT, question)

    forced = {"type": "function", "name": "note"}
    tool = forced | {"parameters": BIRD, "strict": True}
    (call,) = api.responses.create(**ask, tools=[tool], tool_choice=forced).output
    assert call.name == "note"
    sdk.Bird.model_validate_json(call.arguments)


def test_anthropics_sdk_gives_transformers_description_and_a_call(server):
    api, question = anthropic_sdk.connect(server.url, api_key=KEY), "Describe this image in detail."
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(CAT).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    ask = {"model": DEFAULT_MODEL, "messages": [{"role": "user", "content": content}]}
    greedy = ask | {"extra_body": {"temperature": 0}}
    described = anthropic_sdk.created_and_streamed(api, **greedy, max_tokens=16)
    assert described.content[0].text == transformers_answer(CAT, question)
    length = real_oracle().inputs(CAT, question).input_ids.numel()
    assert api.messages.count_tokens(**ask).input_tokens == length

    tool, forced = {"name": "note", "input_schema": BIRD}, {"type": "tool", "name": "note"}
    (call,) = api.messages.create(**greedy, max_tokens=99, tools=[tool], tool_choice=forced).content
    assert call.name == "note"
    sdk.Bird.model_validate(call.input)


def test_the_handle_gives_choices_with_transformers_logprobs(client):
    question = "Describe this image."
    options = {"n": 2, "seed": 1, "temperature": 0.7, "presence_penalty": 1, "max_tokens": 24}
    first = client.chat(question, images=[CAT], logprobs=True, **options)
    assert first.token_ids != first.others[0].token_ids
    assert first.usage.accepted_drafts > 0
    for reply in first, *first.others:
        logits = real_oracle().forward((CAT, question), reply.token_ids)[0]
        logprobs = logits[-len(reply.token_ids) - 1 : -1].log_softmax(-1)
        expected = [float(line[at]) for line, at in zip(logprobs, reply.token_ids, strict=True)]
        ours = [token.logprob.logprob for token in reply.tokens]
        assert ours == pytest.approx(expected, abs=2e-3)

    prompt = client.tokenize(question, images=[CAT])
    assert prompt == real_oracle().inputs(CAT, question).input_ids[0].tolist()
    assert question in client.detokenize(prompt)


def test_the_handle_gives_json_and_tool_calls(client):
    form = {"type": "json_object", "schema": sdk.SIGHTING["function"]["parameters"]}
    sdk.Sighting.model_validate_json(client.chat("A bird?", response_format=form, seed=1).text)
    named = {"type": "function", "function": {"name": "Sighting"}}
    reply = client.chat("Any birds?", tools=[sdk.SIGHTING], tool_choice=named, seed=1)
    assert reply.finish_reason == "tool_calls"
    sdk.Sighting.model_validate_json(reply.tool_calls[0].arguments)


def run_as_a_user(server, *command, piped=""):
    environment = os.environ | {"OPENAI_BASE_URL": f"{server.url}/v1", "EYRIE_API_KEY": KEY}
    result = subprocess.run(
        command, input=piped, env=environment, cwd=PHOTOS, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


SERVED_EXAMPLES = {
    "openai_picture.py cat.jpg": r"\bcat\b",
    "openai_adapters.py cat.jpg Describe": r"SmolVLM-256M-Instruct: \w",
    "openai_pdf.py {pdf} Total? Transcribe.": r"(?s)4,?827.* [1-9]\d* of \d+ tokens cached",
    "openai_parse.py cat.jpg": r"Label\(subject=.*, kind=.*, is_outdoors=(True|False)\)",
    "openai_tools.py": r"GetWeather\(city='Oslo'\) gives 'snowing, -4 degrees'\n.*\w",
    "handle.py cat.jpg coffee.jpg --port {port}": r"(?si)(?=.*coffee.jpg: \w).*cat.jpg: .*\bcat\b",
}


@pytest.mark.parametrize(("command", "expected"), SERVED_EXAMPLES.items(), ids=SERVED_EXAMPLES)
def test_an_example_runs(server, command, expected, tmp_path):
    (pdf := tmp_path / "invoice.pdf").write_bytes(pdf_of(text_page("Total: $4827")))
    name, *arguments = command.format(port=server.port, pdf=pdf).split()
    assert re.search(expected, run_as_a_user(server, sys.executable, EXAMPLES / name, *arguments))


def test_the_video_example_finds_its_clip_cached(server, tmp_path):
    (clip := tmp_path / "clip.mp4").write_bytes(slideshow("cat"))
    printed = run_as_a_user(server, sys.executable, EXAMPLES / "openai_video.py", clip)
    assert re.search(r"\bcats?\b", printed)
    assert int(re.findall(r"\((\d+) of", printed)[-1]) >= 64


def test_no_example_goes_untested():
    tested = {command.split()[0] for command in SERVED_EXAMPLES} | {"openai_video.py"}
    with_own_ray = {"composed.py", "ray_data.py"}
    assert {path.name for path in EXAMPLES.glob("*.py")} - tested == with_own_ray


def test_the_terminal_chat_gets_an_answer_about_an_image(server):
    before = server.metrics()["prompt_tokens_total"]
    command = EYRIE, "chat", "--url", server.url, "--image", "cat.jpg"
    assert run_as_a_user(server, *command, piped="What animal is this? Answer in a word.").strip()
    assert server.metrics()["prompt_tokens_total"] > before + 64  # the image's tokens


def test_the_handle_refuses_what_http_refuses(client):
    with pytest.raises(eyrie.EyrieError, match=r"^image 1 cannot be used") as refusal:
        client.chat("?", images=[b"text"])
    assert refusal.value.status == 400


def test_a_chunked_body_is_read_whole_and_refused_past_the_limit(server):
    def post(*chunks):
        url, headers = f"{server.url}/tokenize", {"Authorization": f"Bearer {KEY}"}
        return httpx2.post(url, content=iter(chunks), headers=headers, trust_env=False, timeout=60)

    tokens = post(b'{"prompt": "Two ', b'cats"}').json()["tokens"]
    assert tokens == real_oracle().processor.tokenizer.encode("Two cats")
    refusal = post(*[b" " * 2**20] * 65)
    assert refusal.status_code == 413
    assert "64 MiB" in refusal.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "encoding", "prefilling", "decoding"])
def test_a_dropped_socket_frees_everything(server, phase, stream):
    wait_until_idle(server)
    before = server.metrics()
    parts, sign = {
        "queued": (["Hi"], "num_requests_waiting"),
        "encoding": ([tiny.image(int(stream))], "encoder_cache_pins"),
        "prefilling": ([f"{stream} " * 2500], "num_requests_running"),
        "decoding": (["Hi"], "decode_steps_total"),
    }[phase]
    with ExitStack() as others:
        if phase == "queued":
            for _ in range(2):
                others.enter_context(server.send(chat("Busy", **ENDLESS)))
            wait_until(lambda: server.metrics()["num_requests_running"] == 2)
        with server.send(chat(*parts, stream=stream, **ENDLESS)):
            wait_until(lambda: server.metrics()[sign] > before[sign])
        wait_until(lambda: server.metrics()["num_requests_waiting"] == 0, seconds=30)
    wait_until_idle(server)
    generated = server.metrics()["generation_tokens_total"] - before["generation_tokens_total"]
    assert generated < (1 if phase in ("encoding", "prefilling") else 1000)


def test_closing_or_cancelling_a_handle_call_frees_everything(server, client):
    async def cancel_one():
        call = asyncio.create_task(client.achat("Hi", **ENDLESS))
        await asyncio.to_thread(wait_until, lambda: server.metrics()["num_requests_running"])
        call.cancel()

    before = server.metrics()["generation_tokens_total"]
    pieces = client.stream("Hi", **ENDLESS)
    next(pieces)
    pieces.close()
    wait_until_idle(server)
    asyncio.run(cancel_one())
    wait_until_idle(server)
    assert server.metrics()["generation_tokens_total"] - before < 1000


def test_nothing_listens_beyond_loopback(server):
    def is_loopback(ip):
        address = ipaddress.ip_address(ip)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    exposed = [
        process.cmdline()[0]
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and not is_loopback(connection.laddr.ip)
    ]
    assert exposed == []


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as a second user")
def test_a_second_user_can_reach_no_secret_socket_or_log(server):
    def as_nobody(*command):
        ids = {"user": 65534, "group": 65534, "extra_groups": []}
        return subprocess.run(command, **ids, cwd="/", capture_output=True, text=True).stdout

    family = server.processes()
    paths = {file.path for p in family for file in p.open_files() if "/eyrie-" in file.path}
    paths |= {c.laddr for p in family for c in p.net_connections("unix") if c.laddr.startswith("/")}
    paths |= {p.environ().get("RAY_AUTH_TOKEN_PATH", "") for p in family} - {""}
    assert {"token", "raylet", "raylet.out"} <= {Path(path).name for path in paths}
    assert as_nobody("ls", "-d", "/etc/passwd", *paths).split() == ["/etc/passwd"]

    token = Path(next(path for path in paths if path.endswith("/token"))).read_text()
    command_lines = as_nobody("cat", *(f"/proc/{process.pid}/cmdline" for process in family))
    assert "raylet" in command_lines
    assert KEY not in command_lines and token not in command_lines


def test_a_request_that_offers_http2_is_answered_over_http1(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMA"}
    headers = offer | {"Authorization": f"Bearer {KEY}"}
    reply = httpx2.post(server.url + CHAT, json=chat("Hi"), headers=headers, **DIRECTLY)
    assert (reply.status_code, reply.http_version) == (200, "HTTP/1.1")


def test_a_refused_preflight_gets_its_400(server):
    headers = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    assert httpx2.options(server.url + CHAT, headers=headers, **DIRECTLY).status_code == 400


def test_stalled_uploads_take_no_place_in_the_queue(server):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
    with ExitStack() as stalled:
        for _ in range(40):
            upload = stalled.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            upload.sendall(f"{head}Content-Length: 60000000\r\n\r\n{{".encode())
        for _ in range(3):
            assert post_chat(server, chat("Hi", max_tokens=1)).status_code == 200


def test_an_answer_that_is_sent_back_is_cached_whole(server):
    question = message(CAT, "Describe this image in detail, please.")
    first = post_chat(server, chat(messages=[question], max_tokens=80)).json()
    history = [question, first["choices"][0]["message"], message("And its eyes?")]
    usage = post_chat(server, chat(messages=history, max_tokens=1)).json()["usage"]
    assert first["usage"]["completion_tokens"] > 48
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - PAGE_SIZE - 1


def test_the_dashboard_asks_only_for_metrics_that_exist(server, client):
    client.chat("Describe this image in detail.", images=[CAT], temperature=0, max_tokens=128)
    figures = server.metrics()
    assert dashboard_metrics(of_learner=False) <= set(figures)
    assert figures["worker_busy_seconds_total"] > 0
    first_position = r'accepted_tokens_per_pos_total\{.*position="0".*\} (\S+)'
    assert float(re.findall(first_position, server.get("/metrics"))[0]) > 0


def test_a_slow_stage_and_a_huge_image_are_no_failure(server, client):
    stage, huge = (
        find_worker(server, "stage-1"),
        tiny.to_file(Image.new("RGB", (3600, 3600)), "BMP"),
    )
    stage.suspend()
    threading.Timer(3, stage.resume).start()
    assert client.chat("?", images=[huge], max_tokens=2, ignore_eos=True).finish_reason == "length"
    assert server.replicas()[0]["epoch"] == 0


MISHAPS = [(name, signal.SIGKILL) for name in ("encoder", "stage-0", "drafter")]
MISHAPS += [("stage-1", signal.SIGSTOP), ("stage-1", signal.SIGKILL)]
STORY = {"temperature": 0.8, "seed": 5, "max_tokens": 300, "ignore_eos": True}


def ask_at_length(client, number):
    """Text before the image, so that the encoder has a part in the end of the prefill."""
    parts = f"{number} cats. " * 300, CAT, "What is this?"
    return client.chat([message(*parts)], temperature=0.8, seed=number, max_tokens=8).token_ids


def find_worker(server, name):
    return psutil.Process(next(w["pid"] for w in server.workers() if w["name"] == name))


@pytest.fixture(scope="module")
def undisturbed(server, client):
    story = client.chat("Tell a story.", **STORY).token_ids
    answers = [ask_at_length(client, number) for number in range(len(MISHAPS))]
    find_worker(server, "drafter").kill()  # while it is idle; this also empties the caches
    wait_until(lambda: server.health() == 503)
    wait_until(lambda: server.health() == 200)
    return story, answers


@pytest.mark.parametrize(("name", "mishap"), [*MISHAPS[:2], *starmap(slow, MISHAPS[2:])])
def test_a_stream_and_a_prefill_go_on_after_a_worker_is_lost(
    server, client, undisturbed, name, mishap
):
    number, victim = MISHAPS.index((name, mishap)), find_worker(server, name)
    (before,) = server.replicas()
    pieces = client.stream("Tell a story.", **STORY)
    story = list(next(pieces).token_ids)
    prompt_tokens = server.metrics()["prompt_tokens_total"]
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask_at_length, client, number)
        wait_until(lambda: server.metrics()["num_requests_running"] == 2)
        victim.send_signal(mishap)
        assert server.metrics()["prompt_tokens_total"] == prompt_tokens  # it was in mid-prefill
        story += [token for piece in pieces for token in piece.token_ids]
        assert (story, answer.result()) == (undisturbed[0], undisturbed[1][number])
    (after,) = server.replicas()
    assert (after["id"], after["epoch"]) == (before["id"], before["epoch"] + 1)
    pairs = zip(before["workers"], after["workers"], strict=True)
    assert [old["name"] for old, new in pairs if old["pid"] != new["pid"]] == [name]
    wait_until(lambda: not is_alive(victim), 30)
    wait_until_idle(server)


def open_stream(server, **options):
    api = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    body = chat("Hi") | {"model": DEFAULT_MODEL, "stream": True}
    chunks = api.chat.completions.create(**body, extra_body=options)
    next(chunks)
    return chunks


def test_a_dead_coordinator_is_an_error_and_is_replaced_with_no_worker_left_over(server, client):
    workers = [psutil.Process(worker["pid"]) for worker in server.workers()]
    chunks, pieces = open_stream(server, **ENDLESS), client.stream("Hi", **ENDLESS)
    next(pieces)
    (replica,) = (p for p in server.processes() if is_alive(p) and "ServeRepli" in p.name())
    with ThreadPoolExecutor() as threads:
        unstreamed = threads.submit(post_chat, server, chat("Hi", **ENDLESS))
        wait_until(lambda: server.metrics()["num_requests_waiting"] == 1)
        replica.kill()
    assert unstreamed.result().status_code == 503
    assert "no replica answered" in unstreamed.result().json()["error"]["message"]
    with pytest.raises(openai.APIError, match="the replica was lost"):
        list(chunks)
    with pytest.raises(eyrie.EyrieError, match="did not answer"):
        list(pieces)
    assert server.health() == 503
    wait_until(lambda: not any(map(is_alive, workers)), 30)
    wait_until(lambda: server.health() == 200, 300)
    assert client.chat("Hi", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


def test_sigterm_lets_a_running_request_finish_and_refuses_new_ones(server, client):
    sys.modules["ray"].shutdown()  # Ray ends a process whose cluster has gone
    family, stage = server.processes(), find_worker(server, "stage-0")
    chunks = open_stream(server, max_tokens=200, ignore_eos=True)
    stage.suspend()  # so that the request surely outlasts the signal
    os.kill(server.process.pid, signal.SIGTERM)
    wait_until(lambda: server.health() == 503, 30)
    stage.resume()
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert server.process.wait(60) == 0
    assert [process for process in family if is_alive(process)] == []
    assert "outcome=length images=0" in server.log
