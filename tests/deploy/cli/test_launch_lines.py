"""vLLM's launch lines become settings, or are refused with every fault and its way out."""

import shlex
from importlib import metadata
from pathlib import Path

import pytest

from eyrie.cluster.setting_groups import GenerationDefaults
from eyrie.cluster.settings import Settings
from eyrie.cluster.vllm_flags import VLLM_FLAGS, as_flag
from eyrie.deploy.cli import serve as server
from eyrie.deploy.cli.main import main


@pytest.fixture
def settings_of(monkeypatch):
    monkeypatch.setattr(server, "run_server", (served := []).append)

    def settings_of(line):
        assert main(["serve", *shlex.split(line)]) == 0
        return served.pop()

    return settings_of


@pytest.fixture
def faults_of(monkeypatch, capsys):
    monkeypatch.setattr(server, "run_server", lambda _: pytest.fail("the line was accepted"))

    def faults_of(line):
        with pytest.raises(SystemExit, match=r"[12]"):
            raise SystemExit(main(["serve", *shlex.split(line)]))
        return capsys.readouterr().err.splitlines()

    return faults_of


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("-tp 1 --tensor-parallel 1 --enable-prefix-caching --enable-chunked-prefill", {}),
        ("--async-scheduling --mm-encoder-tp-mode data --enable-expert-parallel -O3", {}),
        ("--disable-log-requests --swap-space 32 --distributed-executor-backend mp", {}),
        ("--guided-decoding-backend xgrammar --disable-chunked-mm-input --tokenizer m", {}),
        ("""--compilation-config '{"mode": 3}' -cc.mode=3 --attention-backend FLASH_ATTN""", {}),
        ("--kernel-config.enable_flashinfer_autotune=False --moe-backend auto", {}),
        ("--tokenizer_mode mistral --config_format mistral --load-format=mistral", {}),
        ("--tokenizer-mode inkling --block-size 128 --enable-auto-tool-choice", {}),
        ("--kv-cache-dtype fp8_e5m2", {"kv_cache_dtype": "fp8_e5m2"}),
        ("--model m --kv-cache-dtype auto --generation-config auto --max-model-len auto", {}),
        ("--max-model-len -1 --limit-mm-per-prompt.video 4 --limit_mm_per_prompt.audio=0", {}),
        ("--load-format fastsafetensors --safetensors-load-strategy lazy --linear-backend x", {}),
        (
            """--speculative-config '{"method": "qwen3_5_mtp", "moe_backend": "triton"}' """
            "--speculative-config.enforce_eager true",
            {"speculative_config": {"method": "mtp"}},
        ),
        (
            """--default-chat-template-kwargs '{"enable_thinking": false}'""",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("--data-parallel-size 4 -pp 2", {"num_replicas": 4, "pipeline_parallel_size": 2}),
        ("-tp 4", {"tensor_parallel_size": 4}),
        ("--max-model-len 8k", {"max_model_len": 8000}),
        ("--max-model-len 8K", {"max_model_len": 8192}),
        ("--max-num-batched-tokens 32.3k", {"max_num_batched_tokens": 32300}),
        ("--kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2 << 30}),
        ("--dtype half --seed 42", {"dtype": "float16", "seed": 42}),
        ("--uvicorn-log-level WARNING", {"log_level": "warning"}),
        ("--tool-call-parser llama4_pythonic", {"tool_call_parser": "pythonic"}),
        ("--tool-call-parser llama4_json", {"tool_call_parser": "llama3_json"}),
        ("--tool-call-parser qwen3_coder", {"tool_call_parser": "qwen3_xml"}),
        ("--tool-call-parser gemma4", {"tool_call_parser": "gemma4"}),
        ("--reasoning-parser gemma4", {"reasoning_parser": "gemma4"}),
        ("--reasoning-parser deepseek_r1", {"reasoning_parser": "qwen3"}),
        ("--language-model-only", {"limit_mm_per_prompt": {"image": 0, "video": 0}}),
        ("--served-model-name a b --port 1", {"served_model_name": ["a", "b"], "port": 1}),
        ("--api-key -a_b", {"api_key": "-a_b"}),
        ("--worker-resources.stage-1 big", {"worker_resources": {"stage-1": "big"}}),
        (
            """--mm-processor-kwargs.size.a 2 --mm-processor-kwargs '{"size": {"b": 3}}' """
            "--mm-processor-kwargs.split=False",
            {"mm_processor_kwargs": {"size": {"a": 2, "b": 3}, "split": False}},
        ),
    ],
)
def test_a_line_means_these_settings(settings_of, line, values):
    assert settings_of(f"m {line}").model_dump() == Settings(model="m", **values).model_dump()


def test_vllms_generation_config_overrides_every_default_of_the_checkpoint(settings_of):
    line = "--generation-config vllm --override-generation-config.top_k 5"
    override = settings_of(line).override_generation_config
    assert override.model_dump(exclude_unset=True) == GenerationDefaults(top_k=5).model_dump()


def test_vllms_config_file_loads_and_flags_override_it(settings_of, tmp_path):
    (config := tmp_path / "vllm.yaml").write_text(
        "no-enable-prefix-caching: true\nasync-scheduling: true\ndata-parallel-size: 2\n"
        "served-model-name: [a, b]\ntensor-parallel-size: 1\nmm-processor-kwargs: {x: 1}"
    )
    settings = settings_of(f"--model m --config {config}")
    assert (settings.enable_prefix_caching, settings.num_replicas) == (False, 2)
    assert settings.api_names == ["a", "b"]
    flags = "--enable-prefix-caching --num-replicas 3 --mm-processor-kwargs.y 2"
    settings = settings_of(f"m --config {config} {flags}")
    assert (settings.enable_prefix_caching, settings.num_replicas) == (True, 3)
    assert settings.mm_processor_kwargs == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("m -tp 0", "tensor_parallel_size: Input should be greater than 0"),
        ("m --kv-cache-dtype int4", "kv_cache_dtype: Input should be 'auto', 'float16', "),
        ("m --calculate-kv-scales", "--calculate-kv-scales is not supported: an FP8 KV cache"),
        ("m -dp 8 -ep", "--enable-expert-parallel is not supported across replicas"),
        ("m --load-format dummy", "--load-format dummy is not supported"),
        ("m --tokenizer other", "--tokenizer is not supported: put its files"),
        ("m --chat-template examples/tool_chat_template_gemma4.jinja", "leave the flag out"),
        ("m --default-mm-loras {}", "--default-mm-loras is not supported: give the adapter in"),
        ("m --limit-mm-per-prompt.audio 1", "audio: it is 1, but Eyrie takes no audio"),
        ("m --limit-mm-per-prompt { --limit-mm-per-prompt.image 1", "this is not JSON"),
        ("m --max-model-len 8kb", "max_model_len: Input should be a valid integer"),
        ("m --model other", "two models are named"),
        ("--served-model-name a org/model", "took 'org/model' as a name, and no model is given"),
        ("m --served-model-name a ''", "none that is empty"),
        ("m --enforce-eager=no", "--enforce-eager takes no value"),
        ("m --hf-token hunter2", "--hf-token is not supported: set HF_TOKEN"),
        ("m --api-key a hunter2", "a word too many after --api-key"),
    ],
)
def test_a_fault_is_named_with_the_way_out(faults_of, line, fault):
    (found,) = faults_of(line)
    assert fault in found and "hunter2" not in found


@pytest.mark.parametrize("misspelt", [{}, {"--colour red": "--colour", "--port": "--port needs"}])
def test_every_fault_is_listed_at_once(faults_of, misspelt):
    expected = misspelt | {
        "--cpu-offload-gb 2": "--cpu-offload-gb 2",
        "--calculate-kv-scales": "--calculate-kv-scales",
        "--dtype int4": "dtype: Input",
        "--max-num-seqs many": "max_num_seqs",
        "-pp 3 --stage-layers 1,1": "pipeline_parallel_size is 3, but",
        "--num-gpus 1 --stage-cores '0|1'": "stage_cores is for the CPU",
    }
    faults = faults_of(" ".join(["m", *expected]))
    assert len(faults) == len(expected)
    assert all(any(part in fault for fault in faults) for part in expected.values())


@pytest.mark.parametrize(
    "flag",
    [
        "--allowed-headers",
        "--cpu-memory-utilization",
        "--decode-context-parallel-size",
        "--disable-prefix-caching",
        "--max-num-partial-prefills",
        "--num-cpus",
        "--override-generation-config.top_a",
        "--tool-parser-plugin",
    ],
)
def test_no_suggestion_means_something_else(faults_of, flag):
    (fault,) = faults_of(f"m {flag} 1")
    assert "did you mean" not in fault


def test_trusting_remote_code_is_answered_with_a_note(settings_of, capsys):
    assert settings_of("m --trust-remote-code") == settings_of("m")
    assert capsys.readouterr().err.count("no checkpoint's code is run") == 1


def test_vllms_key_variable_still_protects_the_server(settings_of, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert settings_of("m").api_key.get_secret_value() == "theirs"
    monkeypatch.setenv("EYRIE_API_KEY", "ours")
    assert settings_of("m").api_key.get_secret_value() == "ours"


def test_a_misspelt_flag_is_named_beside_the_required_one_that_it_misses(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train-drafter", "m", "--outt", "o"])
    misspelt, missing = capsys.readouterr().err.splitlines()
    assert misspelt.endswith("did you mean '--out'?") and missing.endswith("required: --out")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"eyrie {metadata.version('eyrie-serve')}\n"


def test_the_docs_name_each_of_vllms_flags():
    page = (Path(__file__).parents[3] / "docs" / "vllm.md").read_text()
    assert [name for name in VLLM_FLAGS if as_flag(name) not in page] == []
