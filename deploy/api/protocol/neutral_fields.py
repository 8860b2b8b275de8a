"""Fields of OpenAI, vLLM and llama.cpp that Eyrie lacks, with the values that have no effect."""

_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    # These only tune a feature that `NEUTRAL_VALUES` allows only when it is off.
    "adaptive_decay",
    "dry_allowed_length",
    "dry_base",
    "dry_penalty_last_n",
    "dry_sequence_breakers",
    "dynatemp_exponent",
    "length_penalty",
    "mirostat_eta",
    "mirostat_tau",
    "spaces_between_special_tokens",
    "xtc_threshold",
}

NEUTRAL_VALUES: dict[str, list[object]] = {
    # OpenAI
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
    # vLLM
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "continue_final_message": [False],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "mm_processor_kwargs": [{}],
    "priority": [0],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "skip_special_tokens": [True],
    "thinking_token_budget": [-1],
    "use_beam_search": [False],
    # llama.cpp
    "adaptive_target": [-1],
    "cache_prompt": [True],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar": [""],
    "id_slot": [-1],
    "lora": [[]],
    "min_keep": [0, 1],
    "mirostat": [0],
    "n_indent": [0],
    "n_keep": [0],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "repeat_last_n": [-1],
    "return_progress": [False],
    "t_max_predict_ms": [-1, 0],
    "tfs_z": [1],
    "timings_per_token": [False],
    "top_n_sigma": [-1, 0],
    "typical_p": [1],
    "xtc_probability": [0],
}


def is_neutral(name: str, value: object) -> bool:
    return name in _IGNORED or value in NEUTRAL_VALUES.get(name, [])
