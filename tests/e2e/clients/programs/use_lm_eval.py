"""lm-eval on three small tasks. The arguments are its `--model` and `--model_args`.

It prints each task's scores, and the model's response to each request.
"""

import json
import sys

from datasets import Dataset, DatasetDict
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"], 0),
    ("An eagle builds its nest on", ["the sea floor", "a high cliff", "Tuesdays"], 1),
    ("Two plus three makes", ["four", "six", "five"], 2),
    ("Water freezes at", ["0 °C", "100 °C", "451 °F"], 0),
    ("In Japanese, a bird is", ["猫", "鳥", "🦅"], 1),
    ("def add(a, b):\n    return", ["a - b", "None", "a + b"], 2),
    # Longer than a step's tokens, and its choices share pages that the prefix cache could supply.
    ("The kite circles, and the hare runs. " * 36 + "The kite", ["circles", "runs", "sleeps"], 0),
]
DOCUMENTS = [{"start": start, "ends": ends, "right": right} for start, ends, right in QUESTIONS]


def task(output_type, *metrics, **config):
    return {
        "task": output_type,
        "output_type": output_type,
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(DOCUMENTS)),
        "test_split": "test",
        "doc_to_text": "start",
        "metric_list": [{"metric": metric} for metric in metrics],
    } | config


TASKS = [
    task("multiple_choice", "acc", "acc_norm", doc_to_choice="ends", doc_to_target="right"),
    task("loglikelihood_rolling", "bits_per_byte", doc_to_target="start"),
    task(
        "generate_until",
        "exact_match",
        doc_to_target=" {{ ends[right] }}",
        generation_kwargs={"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
    ),
]
evaluation = simple_evaluate(
    *sys.argv[1:], tasks=TASKS, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
)
responses = {
    name: [response for sample in samples for response in sample["filtered_resps"]]
    for name, samples in evaluation["samples"].items()
}
print(json.dumps({"scores": evaluation["results"], "responses": responses}, default=float))
