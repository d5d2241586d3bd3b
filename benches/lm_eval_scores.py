#!/usr/bin/env python3
"""Score one multiple-choice task with lm-eval through `tare serve` and through transformers. Exits 1 if they differ.

    benches/lm_eval_scores.py target/release/tare HuggingFaceTB/SmolLM2-135M-Instruct book.txt

The task is made from the text: given a passage, choose its next words from four. Further arguments go to `tare serve`.
Needs `pip install "lm-eval[api,hf]"`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval

QUESTIONS, CHOICES, PASSAGE_WORDS, CHOICE_WORDS = 100, 4, 40, 6
# For the log probability of one choice, which is some tens in size.
ROUNDING = 0.05


def write_task(text: Path, folder: Path) -> dict[str, Any]:
    words, rng = text.read_text(encoding="utf-8-sig").split(), random.Random(0)
    if len(words) < 10 * PASSAGE_WORDS:
        sys.exit(f"{text} has {len(words)} words, and the task needs {10 * PASSAGE_WORDS}")

    def question() -> str:
        starts = rng.sample(range(PASSAGE_WORDS, len(words) - CHOICE_WORDS), CHOICES)
        answer = rng.randrange(CHOICES)
        passage = " ".join(words[starts[answer] - PASSAGE_WORDS : starts[answer]])
        choices = [" ".join(words[start : start + CHOICE_WORDS]) for start in starts]
        return json.dumps({"passage": passage, "choices": choices, "answer": answer}) + "\n"

    path = folder / "questions.jsonl"
    path.write_text("".join(question() for _ in range(QUESTIONS)))
    return {
        "task": "next_words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "passage",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def evaluate(task: dict[str, Any], model: str, arguments: dict[str, Any]) -> tuple[list[float], list[float]]:
    """The two accuracies, and each choice's log probability."""
    found = lm_eval.simple_evaluate(model, arguments, tasks=[dict(task)], device="cpu", bootstrap_iters=0)
    accuracies = [found["results"][task["task"]][f"{metric},none"] for metric in ("acc", "acc_norm")]
    return accuracies, [choice[0] for sample in found["samples"][task["task"]] for choice in sample["filtered_resps"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("model", help="a checkpoint's folder or hub name")
    parser.add_argument("text", type=Path)
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        task = write_task(given.text, Path(folder))
        command = [given.binary, "serve", given.model, "--port", "0", "--json", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout
                url = json.loads(server.stdout.readline())["url"]
                served = evaluate(
                    task, "local-completions", {"model": given.model, "base_url": f"{url}/v1/completions"}
                )
            finally:
                server.terminate()
        direct = evaluate(task, "hf", {"pretrained": given.model, "dtype": "float32"})
    worst = max(abs(a - b) for a, b in zip(served[1], direct[1], strict=True))
    print(f"acc and acc_norm: tare {served[0]}, transformers {direct[0]}")
    print(f"the log probabilities of {len(direct[1])} choices differ by {worst:.4f} at most")
    return int(served[0] != direct[0] or worst > ROUNDING)


if __name__ == "__main__":
    sys.exit(main())
