"""`eyrie run-batch`, against the real routes, and against a stand-in that fails on cue."""

import codecs
import json
import os
import signal
import subprocess
import threading
import time
import tracemalloc
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import psutil
import pytest

from eyrie.deploy.api import http
from eyrie.deploy.cli.batch import sender
from eyrie.deploy.cli.batch.flags import BatchFlags
from eyrie.deploy.cli.batch.inputs import open_input
from eyrie.deploy.cli.chat import attachments
from eyrie.deploy.cli.main import main
from tests.kit.live import MODEL, live_server
from tests.kit.pdfs import pdf_of, text_page
from tests.kit.quiet import watched_environment
from tests.kit.rig import chat
from tests.kit.server import EYRIE, KEY, is_alive, wait_until
from tests.kit.tiny import TALL, WIDE

INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")
HANG_UP = object()


def line(custom_id, body=None, **fields):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions"}
    return json.dumps(request | {"body": body or {"user": custom_id}} | fields)


def write(*lines):
    INPUT.write_text("".join(f"{text}\n" for text in lines))


def results():
    return [json.loads(text) for text in OUTPUT.read_text().splitlines()]


def answered():
    return sorted(result["custom_id"] for result in results() if not result["error"])


def texts():
    bodies = {r["custom_id"]: r["response"]["body"] for r in results() if not r["error"]}
    return {name: body["choices"][0]["message"]["content"] for name, body in bodies.items()}


@pytest.fixture(autouse=True)
def in_a_folder_and_in_a_hurry(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EYRIE_API_KEY", KEY)
    monkeypatch.setattr(sender, "RETRY_AFTER_S", 0.01)


@pytest.fixture(scope="module")
def live(vision_model):
    """Its queue is far shorter than a batch."""
    with live_server(vision_model, api_key=KEY, max_num_seqs=2, max_waiting_requests=1) as (url, _):
        yield url


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        remaining, name = int(self.headers["Content-Length"]), None
        if remaining < 1000:
            name = json.loads(self.rfile.read(remaining)).get("user")
        else:
            while remaining:
                remaining -= len(self.rfile.read(min(remaining, 1 << 16)))
        self.server.asked.append(name)
        if (status := self.server.fate(name)) is not HANG_UP:
            error = {"error": {"message": "no"}}
            self.reply(status, {"model": self.server.model} if status == 200 else error)

    def reply(self, status, content):
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def server():
    with StandIn(("127.0.0.1", 0), Handler) as server:
        server.asked, server.model, server.fate = [], MODEL, lambda _: 200
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, capsys):
    def run(*flags, url=server.url):
        server.asked.clear()
        status = main(["run-batch", "-i", str(INPUT), "-o", str(OUTPUT), "--url", url, *flags])
        return status, capsys.readouterr().err

    return run


def test_a_batch_longer_than_the_queue_gets_the_answers_of_single_requests(run, live):
    bodies = {f"r{n}": chat(WIDE, "?" * n, max_tokens=4) for n in range(1, 11)}
    write(
        *(line(name, body | {"stream": True}) for name, body in bodies.items()),
        line("other model", chat("?", model="gpt-4o")),
        line("no route", url="/v1/embeddings"),
    )
    status, printed = run(url=live)
    api = openai.OpenAI(base_url=f"{live}/v1", api_key=KEY).chat.completions
    assert texts() == {
        name: api.create(model=MODEL, **body).choices[0].message.content
        for name, body in bodies.items()
    }
    failed = {result["custom_id"]: result for result in results() if result["error"]}
    assert [result["response"]["status_code"] for result in failed.values()] == [404, 404]
    assert failed["other model"]["error"]["code"] == "model_not_found"
    assert status == 3 and "12/12" in printed and "10 answered, 2 failed" in printed


def test_a_folder_is_asked_about_and_a_repaired_image_runs_again(run, live):
    files = {"a.png": WIDE, "sub/b.PNG": TALL, "bad.jpg": b"?", "empty.png": b""}
    for name, content in (files | {"._a.png": b"?", "notes.txt": b"?"}).items():
        (path := Path("photos", name)).parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    flags = ["-i", "photos", "--extra-body", '{"max_tokens": 4, "temperature": 0}', "--prompt"]
    assert run(*flags, "?", url=live)[0] == 3
    assert len(results()) == 4 and answered() == ["a.png", "sub/b.PNG"]
    Path("photos/bad.jpg").write_bytes(WIDE)
    Path("photos/empty.png").unlink()
    assert run(*flags, "?", url=live)[0] == 0
    api = openai.OpenAI(base_url=f"{live}/v1", api_key=KEY).chat.completions
    alone = api.create(model=MODEL, **chat(WIDE, "?", max_tokens=4)).choices[0].message.content
    assert len(results()) == 3 and texts()["bad.jpg"] == texts()["a.png"] == alone
    assert "3 of the requests answered in out.jsonl have changed" in run(*flags, "!", url=live)[1]


def test_a_folders_pdfs_and_clips_are_asked_about_too(run, live):
    Path("inbox").mkdir()
    Path("inbox/a.PDF").write_bytes(pdf_of(text_page("One")))
    Path("inbox/b.mov").write_bytes(b"clip")
    flags = ["-i", "inbox", "--extra-body", '{"max_tokens": 1}', "--prompt", "?"]
    assert (run(*flags, url=live)[0], answered()) == (3, ["a.PDF"])
    _, clip = open_input(BatchFlags(Path("inbox"), OUTPUT, "?"))
    assert json.loads(clip.load().body)["messages"][0]["content"][0]["type"] == "video_url"


def test_an_image_past_the_servers_limit_is_a_failure_and_not_an_outage(run, live, monkeypatch):
    monkeypatch.setattr(http, "MAX_BODY_BYTES", 1 << 20)
    Path("huge.png").write_bytes(bytes(12 << 20))
    assert run("-i", ".", "--prompt", "?", "--retry-timeout", "0", url=live)[0] == 3
    assert results()[0]["response"]["status_code"] == 413


def test_a_wrong_key_stops_the_run_and_records_nothing(run, live, server):
    write(line("a"))
    assert "refused the key" in run("--api-key", "wrong", url=live)[1]
    server.fate = lambda _: 401
    assert run()[0] == 1 and results() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_read_as_people_save_them(run, encoding):
    second = line("é\u2028").replace("\\u00e9\\u2028", "é\u2028")
    INPUT.write_bytes(f"{line('a')}\r\n\r\n  \r\n{second}\r\n\ufeff{line('c')}".encode(encoding))
    assert run()[0] == 0 and answered() == ["a", "c", "é\u2028"]


def test_bad_lines_are_recorded_once_and_the_rest_runs(run, server):
    write("{", "[]", line(None), line("a"), line("a"), line("get", method="GET"), "[" * 100_000)
    with INPUT.open("ab") as file:
        file.write(b'{"custom_id": "caf\xe9"}\n' + line("b", url="chat").encode())
    assert run()[0] == 3 and server.asked == ["a"]
    faults = [(r["error"]["message"][:6], r["error"]["code"]) for r in results() if r["error"]]
    assert faults == [
        ("line 1", "invalid_json_line"),
        ("line 2", "invalid_json_line"),
        ("line 3", "missing_custom_id"),
        ("line 5", "duplicate_custom_id"),
        ("line 6", "invalid_request"),
        ("line 7", "invalid_json_line"),
        ("line 8", "invalid_json_line"),
        ("line 9", "invalid_request"),
    ]
    assert [result["custom_id"] for result in results()].count("a") == 1
    before = OUTPUT.read_bytes()
    assert run()[0] == 3 and server.asked == [] and OUTPUT.read_bytes() == before
    write(line("c"), line("a"), line("b"))
    assert run()[0] == 0 and sorted(server.asked) == ["b", "c"] and len(results()) == 3


def test_a_run_resumes_from_an_output_cut_anywhere(run, server):
    write(*map(line, "abc"))
    run("--max-concurrency", "1")
    whole = OUTPUT.read_bytes()
    size = len(whole) // 3
    for cut in 0, 3, size - 2, size - 1, size, size + 1, size + 40, len(whole) - 1:
        OUTPUT.write_bytes(whole[:cut])
        assert run("--max-concurrency", "1")[0] == 0 and OUTPUT.read_bytes() == whole
        assert server.asked == list("abc")[(cut + 1) // size :]
    OUTPUT.write_bytes(codecs.BOM_UTF8 + whole[:size].replace(b"\n", b"\r\n") + bytes(9))
    assert run()[0] == 0 and sorted(server.asked) == ["b", "c"]


def test_a_second_run_is_refused_until_the_first_is_killed(run, server):
    write(*map(line, "abcd"))
    OUTPUT.write_text('{"id')  # so the first run replaces the file that it locked
    released = threading.Event()
    server.fate = lambda name: 200 if name in "ab" or released.wait(60) else HANG_UP
    with subprocess.Popen(
        [EYRIE, "run-batch", "-i", INPUT, "-o", OUTPUT, "--url", server.url]
    ) as p:
        wait_until(lambda: OUTPUT.read_text().count("\n") == 2 and len(server.asked) == 4)
        status, printed = run()
        p.kill()
    released.set()
    assert status == 1 and "another run is writing out.jsonl" in printed
    assert run()[0] == 0 and sorted(server.asked) == ["c", "d"] and answered() == list("abcd")


@pytest.mark.parametrize("failure", [429, 502, 503, HANG_UP])
def test_a_busy_or_absent_server_is_asked_again(run, server, failure):
    write(*map(line, "abc"))
    server.fate = lambda name: failure if server.asked.count(name) < 3 else 200
    assert run()[0] == 0 and answered() == list("abc") and len(server.asked) == 9


def test_what_the_server_failed_runs_again_and_what_it_refused_only_on_request(run, server):
    write(*map(line, "abcd"))
    server.fate = {"a": 200, "b": 400, "c": 500, "d": 503}.get
    status, printed = run("--retry-timeout", "0.1", "--max-concurrency", "1")
    assert status == 1 and "1 answered, 2 failed, 1 left" in printed and "(503 " in printed
    server.fate = lambda _: 200
    assert run()[0] == 3 and sorted(server.asked) == ["c", "d"]
    assert run("--retry-failed")[0] == 0 and server.asked == ["b"]
    assert len(results()) == 4 and answered() == list("abcd")


def test_a_full_queue_is_kept_full_but_not_flooded(run, server):
    places, num_busy = threading.Semaphore(4), []

    def fate(_):
        if not places.acquire(blocking=False):
            return 429
        num_busy.append(4 - places._value)
        time.sleep(0.03)
        places.release()
        return 200

    server.fate = fate
    write(*(line(str(n)) for n in range(60)))
    assert run("--max-concurrency", "32")[0] == 0
    assert len(server.asked) < 60 * 2 and max(num_busy[30:]) == 4


def test_an_input_may_grow_and_shrink_but_an_answered_request_may_not_change(run, server):
    write(line("a"), line("b"))
    run()
    write(line("c"), line("b"))
    assert "Keeping 1 answers" in run()[1] and server.asked == ["c"] and answered() == list("abc")
    before = OUTPUT.read_bytes()
    write(line("b", {"user": "changed"}), line("c"))
    assert "have changed since, first 'b'" in run()[1]
    write(line("x"))
    assert "the results of another input" in run()[1]
    write(line("b"), line("x"))
    server.model = "larger"
    assert "holds answers of 'tiny', but the server has 'larger'" in run()[1]
    assert OUTPUT.read_bytes() == before


@pytest.mark.parametrize(
    "content",
    [
        "notes",
        "\0\0\0",
        line("a") + "\n",
        '{"id": "batch_req_1", "custom_id": "a", "response": null, "error": null}',
        '{"id": "eyrie-12\n\n',
    ],
)
def test_some_other_file_is_left_alone(run, content):
    write(line("a"))
    OUTPUT.write_text(content)
    assert "line 1 of out.jsonl is not a result" in run()[1] and OUTPUT.read_text() == content


def test_memory_does_not_grow_with_the_images(run, server, monkeypatch):
    monkeypatch.setattr(sender, "MAX_HELD_BYTES", 1 << 20)
    monkeypatch.setattr(attachments, "_MAX_BYTES", 1 << 20)  # a read reserves this much at first
    Path("photos").mkdir()
    for number in range(60):
        Path(f"photos/{number}.png").write_bytes(bytes(300_000))
    opens_at = time.monotonic() + 1  # long enough to read every image, if nothing held it back
    server.fate = lambda _: time.sleep(max(opens_at - time.monotonic(), 0)) or 200
    tracemalloc.start()
    try:
        assert run("-i", "photos", "--prompt", "?")[0] == 0
        assert tracemalloc.get_traced_memory()[1] < 8 << 20  # the bodies are 24 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-i missing", "missing does not exist"),
        ("-i .", "give --prompt"),
        ("-i . --prompt ?", "holds no image"),
        ("-i array.json", "holds no request (line 1: it is not a JSON object)"),
        ("--prompt ?", "is for a folder"),
        ("-o .", "must be a file"),
        ("-o in.jsonl", "is not a result"),
        ("--max-concurrency 0", "must be 1 or more"),
        ("--port 1", "leave out --host and --port"),
        ("--max-num-seqs 2", "but --max-num-seqs would start one"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_is_sent(run, server, flags, expected):
    write(line("a"))
    Path("array.json").write_text(f"[{line('a')}]")
    status, printed = run(*flags.split())
    assert status == 1 and expected in printed and server.asked == []


@pytest.mark.ray
@pytest.mark.slow
def test_its_own_server_ends_with_it_even_if_it_is_killed(tmp_path, vision_model):
    write(*(line(f"{n:02}", chat(WIDE, "?", max_tokens=40)) for n in range(30)))
    words = [EYRIE, "run-batch", "-i", INPUT, "-o", OUTPUT, vision_model, "--num-gpus", "0"]

    def start():
        num_lines = OUTPUT.read_text().count("\n")
        batch = subprocess.Popen([*words, "--max-concurrency", "1"], env=os.environ | environment)
        wait_until(lambda: OUTPUT.read_text().count("\n") > num_lines or batch.poll(), 600)
        family = psutil.Process(batch.pid).children(recursive=True)
        assert "raylet" in [process.name() for process in family if is_alive(process)]
        return batch, family

    OUTPUT.touch()
    with watched_environment(tmp_path) as environment:
        environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[3])
        batch, family = start()
        batch.kill()
        assert batch.wait() == -signal.SIGKILL and OUTPUT.read_text().count("\n") < 30
        wait_until(lambda: not any(map(is_alive, family)), 60)
        batch, family = start()
        assert batch.wait(300) == 0 and not any(map(is_alive, family))
    assert answered() == [f"{n:02}" for n in range(30)]
