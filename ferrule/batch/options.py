"""The settings of a batch. Each field is a flag of `ferrule run-batch`."""

import re
from typing import Literal

from pydantic import Field, field_validator

from ferrule.core.validated import Validated


class BatchOptions(Validated):
    """The two files, and what to do with results that no longer fit."""

    input_file: str = Field(
        default="", description="The requests, one on each line. - is standard input."
    )
    output_file: str = Field(
        default="",
        description="The results. If it exists, the batch resumes. - is standard output.",
    )
    stale_results: Literal["refuse", "drop", "keep"] = Field(
        default="refuse",
        description="What to do with results in the output file whose request or model has "
        "changed since.",
    )

    @field_validator("input_file", "output_file")
    @classmethod
    def _refuse_urls(cls, path: str) -> str:
        if re.match(r"[A-Za-z][A-Za-z\d]+://", path):
            raise ValueError("it must be a local file, or - to pipe it from or to another program")
        return path
