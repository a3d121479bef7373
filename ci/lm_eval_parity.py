"""Scores a model with lm-evaluation-harness, through `ferrule serve` and through transformers.

The harness is heavy, so it gets an environment of its own:

    python3 -m venv /tmp/harness
    /tmp/harness/bin/pip install -c ci/constraints.txt torch 'lm_eval[api,hf]'
    /tmp/harness/bin/python ci/lm_eval_parity.py http://127.0.0.1:8000 MODEL

The tasks are made here, one for each kind of request that the harness sends.
"""

import json
import sys
import tempfile
from pathlib import Path
from random import Random

import lm_eval

MAX_LOGPROB_ERROR = 0.05  # summed over a continuation; KV has 16 bits

CAPITALS = {
    "Austria": "Vienna",
    "Canada": "Ottawa",
    "Chile": "Santiago",
    "Egypt": "Cairo",
    "France": "Paris",
    "Ghana": "Accra",
    "Iceland": "Reykjavík",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Latvia": "Riga",
    "Mongolia": "Ulaanbaatar",
    "Morocco": "Rabat",
    "Nepal": "Kathmandu",
    "Peru": "Lima",
    "Türkiye": "Ankara",
    "Uruguay": "Montevideo",
}


def questions():
    random, cities = Random(0), list(CAPITALS.values())
    pairs = [(f"The capital of {name} is", city, cities) for name, city in CAPITALS.items()]
    for _ in range(16):
        a, b = random.randrange(2, 13), random.randrange(2, 13)
        pairs.append((f"{a} times {b} equals", str(a * b), list(map(str, range(4, 145)))))
    for question, answer, pool in pairs:
        choices = [answer, *random.sample([other for other in pool if other != answer], 3)]
        random.shuffle(choices)
        yield {"question": question, "answer": answer, "choices": choices}


def tasks(data):
    def task(output_type, metric, **settings):
        return {
            "task": output_type,
            "output_type": output_type,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
            "doc_to_text": "{{question}}",
            "doc_to_target": " {{answer}}",
            "target_delimiter": "",
            "metric_list": [{"metric": metric}],
        } | settings

    return [
        task(
            "multiple_choice",
            "acc",
            doc_to_choice="choices",
            doc_to_target="{{choices.index(answer)}}",
            target_delimiter=" ",
        ),
        task("loglikelihood", "acc"),
        task(
            "generate_until",
            "exact_match",
            generation_kwargs={"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        ),
    ]


def evaluate(data, kind, **model_args):
    result = lm_eval.simple_evaluate(kind, model_args, tasks(data), batch_size=8, bootstrap_iters=0)
    scores = {
        name: next(value for key, value in found.items() if key.endswith(",none"))
        for name, found in result["results"].items()
    }
    replies = [
        reply
        for name in sorted(result["samples"])
        for sample in result["samples"][name]
        for reply in sample["filtered_resps"]
    ]
    return scores, replies


def main(url, model):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "questions.jsonl")
        data.write_text("\n".join(map(json.dumps, questions())))
        scores, replies = evaluate(
            data, "local-completions", model=model, base_url=f"{url}/v1/completions"
        )
        expected_scores, expected = evaluate(
            data, "hf", pretrained=model, dtype="float32", device="cpu"
        )
    pairs = list(zip(replies, expected, strict=True))
    error = max(abs(ours[0] - theirs[0]) for ours, theirs in pairs if not isinstance(ours, str))
    differing = sum(a != b if isinstance(a, str) else a[1] != b[1] for a, b in pairs)
    print(f"ferrule:      {scores}\ntransformers: {expected_scores}")
    print(f"{len(pairs)} requests; {differing} texts or greedy flags differ")
    print(f"largest difference in log-likelihood: {error:.4f}")
    return scores == expected_scores and differing == 0 and error < MAX_LOGPROB_ERROR


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
