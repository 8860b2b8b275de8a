"""`eyrie chat`, against a stand-in for the server that says what each test has it say."""

import io
import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from eyrie.deploy.cli.main import main
from eyrie.deploy.media.urls import to_data_url
from tests.kit.server import EYRIE, KEY, wait_until

USAGE = {"completion_tokens": 7, "completion_tokens_details": {"accepted_prediction_tokens": 3}}
END = [{"choices": [], "usage": USAGE}, "[DONE]"]
STALL = object()  # until the client hangs up


def delta(text, field="content"):
    return {"choices": [{"delta": {field: text}}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Bearer {KEY}":
            self.reply(401, {"error": {"message": "no"}})
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": "tiny"}]})
        else:
            self.reply(200, "a web page")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(body["messages"])
        script = self.server.scripts.pop(0) if self.server.scripts else [delta(" Yes."), *END]
        if isinstance(script, tuple):
            self.reply(script[0], {"error": {"message": script[1]}})
            return
        self.send_response(200)
        self.end_headers()
        for event in script:
            if event is STALL:
                with suppress(ConnectionError):
                    self.rfile.read(1)
                self.server.hung_up.set()
            else:
                data = event if isinstance(event, str) else json.dumps(event)
                self.wfile.write(f"data: {data}\n\n".encode())

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("EYRIE_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my cat.png").write_bytes(b"cat")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.scripts, server.hung_up = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def chat(server, capsys, monkeypatch):
    def chat(*flags, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        return main(["chat", "--url", server.url, *flags]), *capsys.readouterr()

    return chat


def user(text, *urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if urls else text,
    }


def assistant(text):
    return {"role": "assistant", "content": text}


CAT = to_data_url(b"cat")


def test_a_quick_question_gives_the_answer_alone_on_stdout(server, chat):
    server.scripts.append([delta("Hm", "reasoning_content"), delta("\n\nA"), delta(" cat"), *END])
    link = f"{server.url}/b.png"
    result = chat("-q", "?", "--image", "my cat.png", "--image", link, "--system-prompt", "S")
    assert result == (0, "A cat\n", "Hm\n")
    assert server.asked == [[{"role": "system", "content": "S"}, user("?", CAT, link)]]


def test_piped_lines_are_the_turns_of_one_conversation(server, chat):
    lines = "\ufeffOne\r\n\r\n/image my cat.png\r\nTwo\r\n/clear\r\n/usr/bin?"
    assert chat(piped=lines.encode()) == (0, "Yes.\n" * 3, "")
    assert server.asked[1:] == [
        [user("One"), assistant("Yes."), user("Two", CAT)],
        [user("/usr/bin?")],
    ]


@pytest.mark.parametrize(
    "typed", ["'my cat.png' ", r"my\ cat.png", "~/my cat.png", "file://{}/my%20cat.png"]
)
def test_a_path_may_be_written_as_a_terminal_drops_it(server, chat, tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    chat(piped=f"/image {typed.format(tmp_path)}\n?".encode())
    assert server.asked == [[user("?", CAT)]]


@pytest.mark.parametrize("url", ["http://{}/", "http://{}/v1", "{}"])
def test_the_url_may_be_written_in_any_usual_way(server, chat, url):
    assert chat("--url", url.format(f"127.0.0.1:{server.server_port}"), "-q", "?")[0] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--url", "127.0.0.1:{deaf}"], "no server answers at http://127.0.0.1"),
        (["--url", "{url}/elsewhere"], "does not answer as Eyrie does"),
        (["--url", "ftp://127.0.0.1"], "is not a URL"),
        (["--url", "127.0.0.1:99999"], "is not a URL"),
        (["--url", "http://"], "is not a URL"),
        (["--api-key", "wrong"], "refused the key; give --api-key, or set EYRIE_API_KEY"),
        (["--api-key", "a\nb"], "the API key has a line break"),
        (["--image", "absent.png"], "cannot read the image 'absent.png': No such file"),
        (["--image", "."], "Is a directory"),
        (["--image", os.devnull], "is empty"),
        (["--video", "/dev/zero"], "the video '/dev/zero' is over 48 MiB"),
    ],
)
def test_what_cannot_start_says_why_in_one_line(server, chat, flags, cause):
    with socket.socket() as deaf:  # held, so that no other test's server gets the port
        deaf.bind(("127.0.0.1", 0))
        flags = [flag.format(deaf=deaf.getsockname()[1], url=server.url) for flag in flags]
        status, out, err = chat(*flags, "-q", "?")
    (line,) = err.splitlines()
    assert (status, out, server.asked) == (1, "", [])
    assert cause in line


@pytest.mark.parametrize(
    ("line", "script", "cause"),
    [
        ("/image absent.png", None, "cannot read the image"),
        ("/image", None, "needs a path or a URL"),
        ("/imgae a.png", None, "did you mean '/image'?"),
        ("?", (429, "the queue\nis full"), "the queue is full"),
        ("?", [{"error": {"message": "a worker died"}}], "a worker died"),
        ("?", [], "hung up before the answer ended"),
        ("?", ["{"], "does not answer as Eyrie does"),
    ],
)
def test_a_failure_loses_neither_the_history_nor_the_images(server, chat, line, script, cause):
    server.scripts += [[delta("A"), *END]] + [script] * (script is not None)
    status, out, err = chat(piped=f"One\n/image my cat.png\n{line}\nTwo".encode())
    (complaint,) = err.splitlines()
    assert (status, out) == (1, "A\nYes.\n")
    assert cause in complaint
    assert server.asked[-1] == [user("One"), assistant("A"), user("Two", CAT)]


def test_files_and_clips_are_sent_in_the_order_given(server, chat):
    link, name, data = "https://a.example/b.mp4", "\x1b[2J.pdf", to_data_url(b"pdf")
    Path(name).write_bytes(b"pdf")
    lines = f"One\n/file {name}\n/video {link}\n/file absent{name}\nTwo"
    _, out, err = chat("--video", link, "--file", name, piped=lines.encode())
    clip = {"type": "video_url", "video_url": {"url": link}}
    pdf = {"type": "file", "file": {"file_data": data, "filename": name}}
    first, _, second = server.asked[-1]
    assert (first["content"][:2], second["content"][:2]) == ([clip, pdf], [pdf, clip])
    assert "cannot read the file" in err and "\x1b" not in out + err


def test_a_refused_image_does_not_spoil_later_turns(server, chat):
    server.scripts.append((400, "image 1 cannot be used"))
    _, _, err = chat("--image", "my cat.png", piped=b"One\nTwo")
    assert "image 1 cannot be used (this message's attachments are dropped)" in err
    assert server.asked[-1] == [user("Two")]


def test_a_conversation_that_has_outgrown_the_context_is_told_the_way_out(server, chat):
    server.scripts += [delta("A"), *END], (400, "the prompt is too long")
    assert "the prompt is too long (/clear starts afresh)" in chat(piped=b"One\nTwo")[2]


def test_neither_the_model_nor_the_server_can_steer_the_terminal(server, chat):
    hostile = "a\x1b[2J\x1b]0;title\x07\x9b1m\r\b\x7f\u202e\ud83d\té"
    server.scripts += [delta(hostile, "reasoning_content"), delta(hostile), *END], (500, hostile)
    _, out, err = chat(piped=b"One\nTwo")
    assert out == "a�[2J�]0;title��1m��?\té\n"
    reasoning, complaint = err.splitlines()
    assert f"{reasoning}\n" == out
    assert complaint.isprintable()


def test_it_loads_nothing_heavy_and_ends_quietly_when_its_reader_leaves(server):
    program = (
        "import sys; from eyrie.deploy.cli.main import main; status = main(sys.argv[1:]);"
        "print(status, {'torch', 'ray', 'numpy', 'PIL'} & set(sys.modules), file=sys.stderr)"
    )
    command = [sys.executable, "-c", program, "chat", "--url", server.url, "-q", "?"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"0 set()\n"


# What the test run inherited must not count: a background job ignores SIGINT, and nohup SIGHUP.
TAKE_THE_TERMINAL = """
import os, signal, sys
stdout = os.dup(1)
os.login_tty(0)
if os.environ["IS_PIPED"]:
    os.dup2(stdout, 1)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
signal.signal(signal.SIGINT, getattr(signal, os.environ["ON_SIGINT"]))
os.execv(sys.argv[1], sys.argv[1:])
"""
UP, CONTROL_C, CONTROL_D = "\x1b[A", "\x03", "\x04"
PROMPT = "\r\n.*> $"  # a terminal ends its lines so


class Terminal:
    """A command on a pseudo-terminal of its own, where Ctrl-C is a keystroke."""

    def __init__(self, *command, on_sigint="SIG_DFL", stdout=None):
        self._keys, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 200))
        plain = {"TERM": "xterm", "NO_COLOR": "", "INPUTRC": os.devnull, "COLUMNS": "200"}
        self.process = psutil.Popen(
            [sys.executable, "-c", TAKE_THE_TERMINAL, *command],
            stdin=theirs,
            stdout=stdout,
            env=os.environ | plain | {"ON_SIGINT": on_sigint, "IS_PIPED": "1" if stdout else ""},
        )
        os.close(theirs)

    def type(self, keys, until):
        # Python notices a signal at the prompt only once it is waiting there.
        wait_until(lambda: not keys or self.process.status() == psutil.STATUS_SLEEPING)
        os.write(self._keys, keys.encode())
        shown = b""
        while not re.search(until.encode(), shown, re.DOTALL):
            assert select.select([self._keys], [], [], 60)[0], (until, shown)
            shown += os.read(self._keys, 4096)
        return shown.decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait(60)
        os.close(self._keys)


@pytest.mark.parametrize("on_sigint", ["SIG_DFL", "SIG_IGN"])
def test_a_conversation_at_a_terminal(server, on_sigint):
    server.scripts += [delta("Hm", "reasoning_content"), delta("A"), *END], [delta("Once"), STALL]
    with Terminal(EYRIE, "chat", "--url", server.url, on_sigint=on_sigint) as terminal:
        assert f"Chatting with tiny at {server.url}" in terminal.type("", PROMPT)
        shown = terminal.type("One\r", f"length 2.00{PROMPT}")
        assert "\x1b[2mHm\x1b[0m\r\nA\r\n\x1b[2m7 tokens, " in shown
        assert "tokens/s, acceptance length 2.00" in shown

        terminal.type("/im\tmy\t\r", f"next message: 1{PROMPT}")
        terminal.type(f"{UP}{UP} more\r", "Once")
        terminal.type(CONTROL_C, f"Stopped.{PROMPT}")
        assert server.hung_up.wait(60)

        terminal.type("never mind", "mind")
        terminal.type(CONTROL_C, PROMPT)
        terminal.type("\x1b[200~two\rlines\x1b[201~\r", f"length 2.00{PROMPT}")
        terminal.type(CONTROL_D, "\n")
        assert terminal.process.wait(60) == 0
    assert server.asked[-1] == [
        user("One"),
        assistant("A"),
        user("One more", CAT),
        assistant("Once"),
        user("two\nlines"),
    ]


def test_a_typed_conversation_gives_a_pipe_the_answers_alone(server, tmp_path):
    with (
        (tmp_path / "answers").open("wb") as answers,
        Terminal(EYRIE, "chat", "--url", server.url, stdout=answers) as terminal,
    ):
        terminal.type("", "> $")
        terminal.type("One\r", PROMPT)
        terminal.type(CONTROL_D, "\n")
        assert terminal.process.wait(60) == 0
    assert (tmp_path / "answers").read_text() == "Yes.\n"
