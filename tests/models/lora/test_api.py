"""Naming adapters, on the command line and in requests."""

import json

import pytest

from eyrie.cluster.errors import SettingsError
from eyrie.cluster.settings import Settings
from eyrie.deploy.cli import serve
from eyrie.deploy.cli.main import main
from tests.kit.routed import CHAT, routed

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 8}


def test_vllms_flags_in_both_forms(monkeypatch):
    monkeypatch.setattr(serve, "run_server", (started := []).append)
    as_json = json.dumps({"name": "c", "path": "team/c", "base_model_name": "m"})
    line = "serve m --enable-lora --max-loras 4 --max-lora-rank 64 --enable-tower-connector-lora"
    modules = ["--lora-modules", "a=runs/lr=3", "b=./b", "--lora_modules", as_json]
    assert main([*line.split(), *modules]) == 0
    named = [(module.name, module.path) for module in started[0].lora_modules]
    assert named == [("a", "runs/lr=3"), ("b", "./b"), ("c", "team/c")]
    assert Settings.parse({"lora_modules": f"[{as_json}]"}).lora_modules[0].name == "c"


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        (["a=x", "m"], "'m' is not NAME=PATH"),
        (["a="], "lora_modules.0.path"),
        (['{"name": "a", "pth": "x"}'], "lora_modules.0.path"),
        (["a=x", "a=y"], "two models are named 'a'"),
        (["m=x"], "two models are named 'm'"),
    ],
)
def test_a_faulty_list_is_refused(modules, words):
    with pytest.raises(SettingsError, match=words):
        Settings.parse({"model": "m", "lora_modules": modules})


def answers(client, **model):
    """The model's name and the text in the reply of each API."""

    def post(path, **body):
        return client.post(path, json=body | model).raise_for_status().json()

    chat = post(CHAT, messages=HELLO, **GREEDY)
    text = post("/v1/completions", prompt="<s>u:Hello<end_of_utterance>a:", **GREEDY)
    response = post("/v1/responses", input="Hello", temperature=0, max_output_tokens=8)
    message = post("/v1/messages", messages=HELLO, **GREEDY)
    return {
        (chat["model"], chat["choices"][0]["message"]["content"]),
        (text["model"], text["choices"][0]["text"]),
        (response["model"], response["output"][0]["content"][0]["text"]),
        (message["model"], message["content"][0]["text"]),
    }


def greedy_text(oracle):
    return oracle.processor.decode(oracle.greedy(("Hello",), 8)[0], skip_special_tokens=True)


def test_the_model_field_picks_the_adapter_in_every_api(vision_model, oracle, everywhere):
    assert greedy_text(oracle) != greedy_text(everywhere)
    modules = (f"tuned={everywhere.folder}",)
    with routed(vision_model, served_model_name="base", lora_modules=modules) as client:
        listed = client.get("/v1/models").json()["data"]
        assert [(m["id"], m.get("parent")) for m in listed] == [("base", None), ("tuned", "base")]
        assert client.get("/v1/models/tuned").json() == listed[1]
        assert answers(client, model="tuned") == {("tuned", greedy_text(everywhere))}
        assert answers(client, model="base") == {("base", greedy_text(oracle))}
        refusal = client.post(CHAT, json={"model": "tunes", "messages": HELLO})
        assert refusal.status_code == 404 and "'base' or 'tuned'" in refusal.text


def test_an_adapter_as_the_model_answers_under_every_name(everywhere):
    with routed(everywhere.folder, served_model_name=["tuned", "alias"]) as client:
        assert answers(client, model="alias") == {("tuned", greedy_text(everywhere))}
        reply = client.post(CHAT, json={"messages": HELLO, **GREEDY}).json()
        assert reply["choices"][0]["message"]["content"] == greedy_text(everywhere)
