"""Edits and resolves checkpoints for the tests."""

import json

import pytest

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ModelError
from ferrule.frontend.checkpoint.resolve import resolve_config


def spec_of(model, **options):
    return resolve_config(EngineOptions(model=str(model), **options)).spec


def refusal(model, **options):
    """Returns the one-line error with which resolving the model fails."""
    with pytest.raises(ModelError) as caught:
        spec_of(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edit(path, *removed, **changed):
    """Removes and sets keys in a JSON file."""
    content = json.loads(path.read_text())
    for key in removed:
        del content[key]
    path.write_text(json.dumps(content | changed))
