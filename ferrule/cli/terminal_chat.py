"""The conversation loop of `ferrule chat`, on standard input and output."""

import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import import_module

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, InvalidRequestError, RequestFailedError
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.inproc import InprocFrontend
from ferrule.frontend.options import TextOptions
from ferrule.frontend.params import RequestOptions

# A model's escape sequences must not drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(
    options: EngineOptions,
    params: SamplingParams,
    system_prompt: str | None,
    chat_template: str | None,
) -> None:
    """Starts an engine, and answers each line of input until the input ends."""
    system = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
    with closing(InprocFrontend(options, TextOptions(chat_template=chat_template))) as frontend:
        try:
            frontend.input_processor.require("generate")
            frontend.input_processor.tokenizer.chat_template()
        except InvalidRequestError as error:
            raise ConfigError(str(error).removeprefix("messages: ")) from None
        history = system
        for line in _read_lines():
            if line == "/clear":
                history = system
                continue
            messages = [*history, {"role": "user", "content": line}]
            try:
                reply = _stream_reply(frontend, messages, params)
            except (InvalidRequestError, RequestFailedError) as error:
                print(f"{str(error).removesuffix('.')}. /clear starts over.", file=sys.stderr)
            else:
                history = [*messages, {"role": "assistant", "content": reply}]


def _read_lines() -> Iterator[str]:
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


def _stream_reply(
    frontend: InprocFrontend, messages: list[dict[str, str]], params: SamplingParams
) -> str:
    """Prints a reply as it is generated and returns it. Ctrl-C ends the reply early."""
    prompt = frontend.input_processor.render(ChatRequest(messages=messages))
    request_state = frontend.input_processor.completion([prompt], params, RequestOptions())
    reply = ""
    with suppress(KeyboardInterrupt), closing(frontend.run([request_state])) as deltas:
        for _, delta, error in deltas:
            if error is not None:
                print()
                raise error
            reply += delta.text
            print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
    print()
    return reply
