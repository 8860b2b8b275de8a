"""The default `eyrie serve`, on real SmolVLM, as its users meet it. The tests share one cluster."""

import asyncio
import ipaddress
import subprocess
import sys
from contextlib import ExitStack

import openai
import psutil
import pytest
from PIL import Image

import eyrie
from tests.kit import tiny
from tests.kit.real import CAT, PROMPTS, real_oracle
from tests.kit.rig import chat, message
from tests.kit.server import KEY, PHOTOS, Server, wait_until

pytestmark = [pytest.mark.real, pytest.mark.ray]
ENDLESS = {"max_tokens": 5000, "ignore_eos": True}
HELD = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "encoder_cache_pins"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--max-num-seqs", "2") as server:
        server.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def client(server):
    yield eyrie.Client.connect(port=server.port)
    sys.modules["ray"].shutdown()


def wait_until_idle(server):
    wait_until(lambda: not any(map(server.metrics().get, HELD)), seconds=60)


def test_four_actors_run_in_four_processes(server):
    workers = server.workers()
    assert [(worker["role"], worker["layers"]) for worker in workers] == [
        ("encoder", None),
        ("stage", [0, 19]),
        ("stage", [19, 30]),
        ("drafter", None),
    ]
    assert len({worker["pid"] for worker in workers} & {p.pid for p in server.family()}) == 4
    assert "one 512-pixel tile" in server.log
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
        forms = [path, str(path), Image.open(path)]
        return await asyncio.gather(*(client.achat("Hm?", images=[f], **options) for f in forms))

    expected = client.chat("Hm?", images=[CAT], **options).text
    assert [reply.text for reply in asyncio.run(ask_all())] == [expected] * 3


def test_the_handle_refuses_what_http_refuses(client):
    with pytest.raises(eyrie.EyrieError, match=r"^image 1 cannot be used") as refusal:
        client.chat("?", images=[b"text"])
    assert refusal.value.status == 400


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "encoding", "prefilling", "decoding"])
def test_a_dropped_socket_frees_everything(server, phase, stream):
    wait_until_idle(server)
    before = server.metrics()
    parts, sign = {
        "queued": (["Hi"], "num_requests_waiting"),
        "encoding": ([tiny.picture(int(stream))], "encoder_cache_pins"),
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


def test_only_the_replicas_token_checked_port_is_open_beyond_loopback(server):
    def is_loopback(ip):
        address = ipaddress.ip_address(ip)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    exposed = [
        process.cmdline()[0]
        for process in server.family()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and not is_loopback(connection.laddr.ip)
    ]
    assert [name.split(":")[2] for name in exposed] == ["ServeReplica"]
