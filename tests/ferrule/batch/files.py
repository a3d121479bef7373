"""Writes the input files of the batch tests, and reads their output."""

import json


def request(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"Hi {custom_id}", "max_tokens": 3}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def encode(*lines):
    """Makes JSON Lines. An item that is already bytes is taken as it is."""
    encoded = (line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
    return b"".join(line + b"\n" for line in encoded)


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
