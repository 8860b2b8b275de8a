"""A running OpenAI-compatible server, seen from outside. The client is light: it shares cores."""

import base64
import json
import time
from collections import Counter
from dataclasses import dataclass
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prompts import MAX_TOKENS

fetch = build_opener(ProxyHandler({})).open


def data_url(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


@dataclass(frozen=True)
class Reply:
    text: str
    sent: float
    arrivals: list[float]  # of each piece of text
    num_prompt_tokens: int
    num_tokens: int

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    ready_s: float

    def ask(
        self, question: str, photo: str | None = None, system: str = "", **fields: object
    ) -> Reply:
        """Streams one answer; greedily, unless `fields` say otherwise."""
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        request = self._request(question, photo, system, fields)
        text, sent, arrivals, usage = "", time.perf_counter(), [], {}
        with fetch(request, timeout=600) as response:
            for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                usage = event.get("usage") or usage
                if piece := "".join(c["delta"].get("content") or "" for c in event["choices"]):
                    text += piece
                    arrivals.append(time.perf_counter())
        arrivals = arrivals or [time.perf_counter()]
        return Reply(text, sent, arrivals, usage["prompt_tokens"], usage["completion_tokens"])

    def ask_whole(self, question: str, photo: str | None = None, **fields: object) -> Reply:
        """The same in one piece."""
        request, sent = self._request(question, photo, "", fields), time.perf_counter()
        with fetch(request, timeout=600) as response:
            reply = json.load(response)
        text, usage = reply["choices"][0]["message"]["content"], reply["usage"]
        arrivals = [time.perf_counter()]
        return Reply(text, sent, arrivals, usage["prompt_tokens"], usage["completion_tokens"])

    def time_completion(self, prompt: list[int], max_tokens: int) -> float:
        """The seconds for exactly this many greedy tokens."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        headers, sent = {"Content-Type": "application/json"}, time.perf_counter()
        request = Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with fetch(request, timeout=600) as response:
            usage = json.load(response)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), max_tokens)
        return time.perf_counter() - sent

    def _request(
        self, question: str, photo: str | None, system: str, fields: dict[str, object]
    ) -> Request:
        parts: list[object] = [{"type": "image_url", "image_url": {"url": photo}}] if photo else []
        messages: list[object] = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": [*parts, {"type": "text", "text": question}]})
        body = {"messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0, **fields}
        headers = {"Content-Type": "application/json"}
        return Request(f"{self.url}/v1/chat/completions", json.dumps(body).encode(), headers)

    def metric(self, name: str) -> float:
        with fetch(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return next(f.samples[0].value for f in families if f.name == f"eyrie:{name}")

    def busy_seconds(self) -> Counter[str]:
        """Each worker's time at work so far. The first reading asks for a fresh heartbeat."""
        for _ in range(2):
            time.sleep(0.5)
            with fetch(f"{self.url}/cluster") as response:
                (replica,) = json.load(response)["replicas"]
        return Counter({worker["name"]: worker["busy_seconds"] for worker in replica["workers"]})

    def processes(self) -> list[psutil.Process]:
        everyone = [self.process, *self.process.children(recursive=True)]
        return [process for process in everyone if process.status() != psutil.STATUS_ZOMBIE]

    def suspend(self) -> None:
        """So that its housekeeping takes nothing from a server that is being timed.

        llama.cpp, which is one process, has none. It also stops listening once it is suspended.
        """
        if self.process.children():
            for process in self.processes():
                process.suspend()

    def resume(self) -> None:
        for process in self.processes():
            process.resume()
        time.sleep(0.4)  # for the timers that have come due

    def memory_gb(self) -> float:
        """PSS, in which a page that processes share counts once."""
        return sum(process.memory_full_info().pss for process in self.processes()) / 1e9

    def idle_cores(self, seconds: float = 5) -> float:
        processes = self.processes()
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(seconds)
        return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / seconds
