"""What cannot be served is refused in one line, before Ray starts."""

import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from huggingface_hub import constants

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.cli import serve as server
from eyrie.deploy.cli.main import main
from eyrie.deploy.serve.discovery import announce, find_server
from eyrie.deploy.serve.embedded import RayAccess
from tests.kit import tiny
from tests.kit.server import free_port, is_alive, wait_until


@pytest.fixture
def refusal(capsys, monkeypatch):
    monkeypatch.setattr(server, "private_ray", lambda: pytest.fail("Ray was about to start"))
    monkeypatch.setattr(server, "_on_stop_signals", lambda handler: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def refusal(*arguments):
        capsys.readouterr()
        assert main(["serve", "--port", str(free_port()), *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("eyrie: error: ")
        return line

    return refusal


@pytest.mark.parametrize(
    "name", ["nobody/no-such-model", "./no/such/folder", "~nobody-at-all/model"]
)
def test_a_wrong_model_name(refusal, name):
    assert f"cannot load '{name}': it is not a folder" in refusal(name)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "unsupported architecture 'mamba'; supported: gemma4, "),
        ({"model_type": "llava"}, "a 'clip_vision_model' vision tower is not supported"),
        ({"draft_vocab_size": 9}, "it is a drafter; name its target"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3 KV heads"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "scaling 'dynamic'"),
        ({"text_config": 3, "model_type": "idefics3"}, "cannot serve"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 9}, "no tensor model.layers.8.input_layernorm.weight"),
    ],
    ids=str,
)
def test_an_unsupported_checkpoint(refusal, text_model, tmp_path, changes, cause):
    shutil.copytree(text_model, tmp_path, dirs_exist_ok=True)
    config = json.loads((text_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("filename", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "config.json of"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "cut short", "model.safetensors is damaged"),
        ("tokenizer.json", "{", "cannot load the tokenizer"),
    ],
)
def test_a_missing_or_damaged_file(refusal, text_model, tmp_path, filename, content, cause):
    shutil.copytree(text_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / filename).unlink()
    if content:
        (tmp_path / filename).write_text(content)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "pattern", "cause"),
    [("mistral3", "*processor*", "has no preprocessor_config"), ("qwen2", "tok*", "no tokenizer")],
)
def test_missing_small_files_are_named_before_weights_are_needed(
    refusal, model_of, tmp_path, family, pattern, cause
):
    absent = shutil.ignore_patterns(pattern, "model*")
    shutil.copytree(model_of(family), tmp_path, ignore=absent, dirs_exist_ok=True)
    assert cause in refusal(tmp_path)


def test_a_drafter_that_does_not_fit(refusal, text_model, tmp_path):
    drafter = tiny.write_drafter(tmp_path, layer={"hidden_size": 64})
    assert "width 64, the target's are 32" in refusal(text_model, "--drafter", drafter)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--pipeline-parallel-size 9", "is 9, but the model has only 8 layers"),
        ("--stage-layers 3,4", "adds up to 7 layers, but the model has 8"),
        ("--stage-cores 0|8000", "names core 8000, but this process may use only"),
        ("--max-model-len 513", "is 513, but the model's limit is 512"),
        ("--max-model-len 99 --kv-cache-memory-bytes 99000", "holds 64 tokens, but 99 are needed"),
        ("--num-speculative-tokens 3", "no drafter is bundled"),
        ("--kv-cache-memory-bytes 1000000000000000", "but the machine has"),
        ("--num-gpus 99", "--num-gpus is 99, but torch finds"),
        ("--num-gpus 1 --stage-cores 0", "stage_cores is for the CPU"),
        ("--gpu-memory-utilization 90", "gpu_memory_utilization: Input should be less than"),
        ("--host 127.0..1", "cannot listen on 127.0..1"),
        ("--max-num-seqs many", "max_num_seqs"),
        ("--config missing.yaml", "cannot read --config missing.yaml"),
    ],
)
def test_settings_that_cannot_work(refusal, text_model, arguments, cause):
    assert cause in refusal(text_model, *arguments.split())


def test_the_command_checks_a_model_without_holding_torch(text_model):
    program = (
        "import sys; from eyrie.deploy.cli.main import main; status = main(sys.argv[1:]);"
        "print(status, 'torch' in sys.modules)"
    )
    flags = "deploy", text_model, "--stage-layers", "3,4", "--max-model-len", "1k"
    result = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True)
    assert result.stdout.endswith("1 False\n")
    assert result.stderr.splitlines() == [
        "eyrie: error: --stage-layers adds up to 7 layers, but the model has 8",
        "eyrie: error: --max-model-len is 1000, but the model's limit is 512",
    ]


def test_the_check_does_not_outlive_a_command_that_is_killed(text_model):
    program = (
        "import subprocess, sys; from eyrie.deploy.cli import main, preflight;"
        "preflight._examine = lambda _: subprocess.run(['sleep', '600']); main.main(sys.argv[1:])"
    )
    flags = "deploy", text_model
    with psutil.Popen([sys.executable, "-c", program, *flags]) as command:
        wait_until(lambda: len(command.children(recursive=True)) == 3)
        family = command.children(recursive=True)
        command.kill()
    wait_until(lambda: not any(map(is_alive, family)), 30)


def test_a_busy_port(refusal):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in refusal("--port", port)


def test_a_ray_address_where_nothing_listens(refusal, text_model):
    address = f"127.0.0.1:{free_port()}"
    assert f"no Ray cluster answers at {address}" in refusal(text_model, "--ray-address", address)


def test_flags_override_the_config_file(monkeypatch, tmp_path):
    (tmp_path / "eyrie.yaml").write_text("model: m\nmax-num-seqs: 3\nport: 1\n")
    served = []
    monkeypatch.setattr(server, "run_server", served.append)
    assert main(["serve", "--config", str(tmp_path / "eyrie.yaml"), "--max-num-seqs", "5"]) == 0
    assert (served[0].model, served[0].max_num_seqs, served[0].port) == ("m", 5, 1)


@pytest.fixture
def settings_from(monkeypatch, tmp_path):
    served = []
    monkeypatch.setattr(server, "run_server", served.append)

    def settings_from(config, *flags, encoding="utf-8"):
        (tmp_path / "eyrie.yaml").write_bytes(config.encode(encoding))
        assert main(["serve", "--config", str(tmp_path / "eyrie.yaml"), *flags]) == 0
        return served.pop()

    return settings_from


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("start", ["\ufeff", "\ufeff\r\n", "\ufeff# Ours\r\n---\r\n"], ids=ascii)
def test_yaml_as_people_save_it_reads_as_clean_yaml(settings_from, encoding, start):
    clean = "model: é\nchat-template: |\n  {{ a }}\n  b\nport: 1\n"
    saved = start + clean.replace("port", "\nport").strip().replace("\n", "\r\n")
    assert settings_from(saved, encoding=encoding) == settings_from(clean)


@pytest.mark.parametrize("again", ["max_num_seqs", "max-num-seqs"])
def test_of_a_key_given_twice_the_last_counts_and_a_flag_overrides_both(settings_from, again):
    config = f"max_num_seqs: 1\n{again}: 2"
    assert settings_from(config).max_num_seqs == 2
    assert settings_from(config, "--max-num-seqs", "3").max_num_seqs == 3


@pytest.mark.parametrize("word", ["off", "'off'", "no", "none", "None", "false"])
def test_any_word_for_off_will_do(settings_from, word):
    settings = settings_from(f"image-links: {word}\nreasoning-parser: {word}")
    assert (settings.image_links, settings.reasoning_parser) == ("off", "none")


def test_a_template_is_sought_beside_the_yaml_file_and_then_in_the_working_folder(
    settings_from, tmp_path, monkeypatch
):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "work" / "t.jinja").write_text("{{ work }}")
    assert settings_from("chat-template: t.jinja").chat_template == "{{ work }}"
    (tmp_path / "t.jinja").write_text("{{ beside }}")
    assert settings_from("chat-template: t.jinja").chat_template == "{{ beside }}"
    assert settings_from("", "--chat-template", "t.jinja").chat_template == "{{ work }}"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("serve --max-num-seq 3", "; did you mean '--max-num-seqs'?"),
        ("serve m --max_modle_len 3", "; did you mean '--max-model-len'?"),
        ("deploy --apikey=hunter2", "; did you mean '--api-key'?"),
        ("chat --images a.png", "; did you mean '--image'?"),
        ("train-drafter m --out o --epoch 1", "; did you mean '--epochs'?"),
        ("serve --colour", "--colour is not a flag of `eyrie serve`"),
    ],
)
def test_a_misspelt_flag_is_named_with_the_nearest(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(complaint)
    assert "hunter2" not in line


def test_the_key_may_come_from_the_environment(monkeypatch):
    served = []
    monkeypatch.setattr(server, "run_server", served.append)
    monkeypatch.setenv("EYRIE_API_KEY", "outer")
    assert main(["serve"]) == main(["serve", "--api-key", "inner"]) == 0
    assert [settings.api_key.get_secret_value() for settings in served] == ["outer", "inner"]


@pytest.mark.parametrize("limit", ["image=4", "image=4,video=0", '{"image": 4}'])
def test_the_image_limit_is_taken_in_each_of_vllms_spellings(settings_from, limit):
    assert settings_from("", "--limit-mm-per-prompt", limit).limit_mm_per_prompt.image == 4


def test_prefix_caching_is_on_unless_a_flag_turns_it_off(settings_from):
    assert settings_from("").enable_prefix_caching
    assert not settings_from("", "--no-enable-prefix-caching").enable_prefix_caching


def test_a_switch_takes_no_value(monkeypatch):
    served = []
    monkeypatch.setattr(server, "run_server", served.append)
    assert main(["serve", "--enforce-eager", "m"]) == main(["serve"]) == 0
    assert [(s.model, s.enforce_eager) for s in served] == [("m", True), (None, False)]


def test_a_server_is_found_only_while_it_runs():
    access = RayAccess("127.0.0.1:1", "token")
    with announce(access, port=1):
        assert find_server(1) == access
    with pytest.raises(EyrieError, match="no `eyrie serve` of yours is ready on port 1"):
        find_server(1)
