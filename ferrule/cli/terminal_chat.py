"""`ferrule chat`: a conversation on standard input and output."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, InvalidRequestError, RequestFailedError
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.options import TextOptions
from ferrule.frontend.params import RequestOptions
from ferrule.local import LocalEngine

# A model's escape sequences must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(
    options: EngineOptions,
    params: SamplingParams,
    system_prompt: str | None,
    chat_template: str | None,
) -> None:
    opening = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
    with closing(LocalEngine(options, TextOptions(chat_template=chat_template))) as local:
        try:
            local.input_processor.require("generate")
            local.input_processor.tokenizer.chat_template()
        except InvalidRequestError as error:
            raise ConfigError(str(error).removeprefix("messages: ")) from None
        history = opening
        for line in _lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _answer(local, asked, params)
            except (InvalidRequestError, RequestFailedError) as error:
                print(f"{str(error).removesuffix('.')}. /clear starts over.", file=sys.stderr)
            else:
                history = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and history
        print("Ctrl-C stops a reply, /clear forgets the conversation, Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if is_interactive else "").strip()
        except EOFError:
            if is_interactive:
                print()
            return
        if line:
            yield line


def _answer(local: LocalEngine, messages: list[dict[str, str]], params: SamplingParams) -> str:
    """Prints the reply as it comes. After Ctrl-C, what came so far is the reply."""
    prompt = local.input_processor.render(ChatRequest(messages=messages))
    request_state = local.input_processor.completion([prompt], params, RequestOptions())
    answer = ""
    with suppress(KeyboardInterrupt), closing(local.run([request_state])) as deltas:
        for _, delta, error in deltas:
            if error is not None:
                print()
                raise error
            answer += delta.text
            print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
    print()
    return answer
