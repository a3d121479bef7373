"""Turns the engine's updates for one choice into deltas, a token at a time.

token -> text -> stops that name a special token or marker -> parser -> reasoning, tool calls
                                                                  `-> answer -> other stops
"""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ferrule.core.request import RequestUpdate, TokenLogprobs
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.parsers.harmony import HarmonyParser
from ferrule.frontend.chat.parsers.parser import Event, ResponseParser, Text
from ferrule.frontend.chat.parsers.response_template import ResponseTemplateParser
from ferrule.frontend.chat.parsers.tag_parser import TagParser
from ferrule.frontend.chat.parsers.text_cursor import WHITESPACE
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import Answer, Delta, Reasoning, ToolCall, ToolCallEnd
from ferrule.frontend.detokenizer import IncrementalDetokenizer
from ferrule.frontend.stops import Piece, PieceMatcher, StopMatcher, Stops
from ferrule.frontend.tokenizer import Tokenizer

_Stop = str | int
"""A stop string, or a stop token's id."""


class _TokenSpan(NamedTuple):
    """The range of characters that a token has bytes in, within all that the model wrote."""

    start: int
    end: int
    logprobs: TokenLogprobs | None
    stop_token_id: int | None


class _AnswerStream:
    """Streams the answer: the text that is neither reasoning nor a tool call.

    It ends the answer at a stop, and sends each token's logprobs along with its text.
    """

    def __init__(self, stops: Stops, *, keep_stop: bool, may_call: bool) -> None:
        self.spans: deque[_TokenSpan] = deque()
        """The tokens whose text the parser has not yet assigned to a part of the response."""
        self._matcher = StopMatcher(stops.in_answer, keep_match=keep_stop)
        self._keep_stop = keep_stop
        self._may_call = may_call
        self._trailing_space: list[str] = []  # dropped if a tool call follows
        self._unsent: deque[tuple[int, TokenLogprobs]] = deque()  # by offset in the answer
        self._num_chars = 0
        self._num_sent = 0

    def add(self, part: Text, delta: Delta, *, may_stop: bool, may_start: bool) -> _Stop | None:
        """Adds text to the answer, and returns the stop string or stop token that it reaches."""
        text, end, _ = part
        start, stop_token_id = end - len(text), None
        if self.spans:
            self.skip_to(start)
        while stop_token_id is None and self.spans and self.spans[0].start < end:
            span = self.spans.popleft()
            offset = max(0, span.start - start)
            if span.logprobs is not None:
                self._unsent.append((self._num_chars + offset, span.logprobs))
            if (stop_token_id := span.stop_token_id) is not None:
                text = text[: span.end - start if self._keep_stop else offset]
        self._num_chars += len(text)
        safe, stop = self._matcher.add(text, may_stop=may_stop, may_start=may_start)
        self._release(safe, delta)
        return stop_token_id if stop is None else stop

    def skip_to(self, end: int) -> None:
        """Forgets the tokens before `end`, which are no part of the answer."""
        while self.spans and self.spans[0].end <= end:
            self.spans.popleft()

    def pause_for_call(self, delta: Delta) -> None:
        """Sends the held text before a tool call, without its trailing whitespace."""
        self._release(self._matcher.flush(), delta)
        self._trailing_space.clear()
        self._unsent.clear()
        self._num_chars = self._num_sent

    def finish(self, delta: Delta) -> None:
        self._send("".join(self._trailing_space) + self._matcher.flush(), delta)

    def _release(self, text: str, delta: Delta) -> None:
        if not self._may_call:
            self._send(text, delta)
            return
        if stripped := text.rstrip(WHITESPACE):
            self._send("".join(self._trailing_space) + stripped, delta)
            self._trailing_space.clear()
        if space := text[len(stripped) :]:
            self._trailing_space.append(space)

    def _send(self, text: str, delta: Delta) -> None:
        if text:
            delta.add(Answer(text))
        self._num_sent += len(text)
        while self._unsent and self._unsent[0][0] < self._num_sent:
            delta.text_logprobs.append(self._unsent.popleft()[1])


class ChoiceProcessor:
    """Detokenizes one choice, applies its stops and runs its reasoning and tool parsers.

    The work for a token does not grow with the text or with the number of stops.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        stops: Stops,
        structure: ResponseStructure,
        index: int = 0,
    ) -> None:
        self.index = index
        self._params = params
        self._stops = stops
        tokens = tokenizer.control_tokens_in(structure.syntax)
        self._markers = {token_id: text for text, token_id in tokens.items()}
        end_tokens = "" if params.ignore_eos else " ".join(structure.end_tokens)
        self._end_ids = tokenizer.control_tokens_in(end_tokens).values()
        self._detokenizer = IncrementalDetokenizer(
            tokenizer,
            prompt_token_ids,
            skip_special_tokens=params.skip_special_tokens,
            kept_ids=self._markers,
            starts_text=structure.starts_text,
        )
        keep_stop = params.include_stop_str_in_output
        self._matcher = PieceMatcher(stops.anywhere, keep_match=keep_stop)
        self._parser = response_parser(structure, tokens)
        self._answer = _AnswerStream(
            stops, keep_stop=keep_stop, may_call=structure.tool_format is not None
        )
        self._is_last_call_complete = False
        self._num_tokens = 0
        self._num_assigned = 0  # tokens; those up to the last event are reasoning or are not
        self._num_chars = 0
        self._num_parsed = 0  # characters; fewer while a stop string may be under way

    def feed(self, update: RequestUpdate) -> Delta:
        """Turns an update into a delta.

        Tokens after a stop are dropped, and so is a last character that is left unfinished.
        """
        delta = Delta(
            self.index, is_first=self._num_tokens == 0, prompt_logprobs=update.prompt_logprobs
        )
        if self._end_ids:
            update = self._up_to_end_token(update)
        stop: _Stop | None = None
        for position, token_id in enumerate(update.token_ids):
            is_stop_token = update.finish_reason == "stop" and position == len(update.token_ids) - 1
            logprobs = None if update.logprobs is None else update.logprobs[position]
            piece = self._detokenize(token_id, logprobs, delta, is_stop_token=is_stop_token)
            if update.is_mid_grammar:
                piece = piece._replace(is_mid_grammar=True)
            pieces, stop = self._matcher.add(piece, may_stop=self._may_stop)
            if is_stop_token and token_id in self._params.stop_token_ids:
                stop = token_id
            if (answer_stop := self._parse(pieces, delta)) is not None:
                return self._finish(delta, update, answer_stop)
            if stop is not None:
                break
        if stop is None and update.finish_reason is None:
            return delta
        answer_stop = self._parse(self._matcher.flush(), delta)
        if answer_stop is None and self._parser is not None:
            events = self._parser.end(is_cut=stop is None and update.finish_reason != "stop")
            answer_stop = self._apply_events(events, delta, may_start=not update.is_mid_grammar)
        return self._finish(delta, update, stop if answer_stop is None else answer_stop)

    def _up_to_end_token(self, update: RequestUpdate) -> RequestUpdate:
        """Ends an update at one of the format's end tokens, which the engine may not know of."""
        for length, token_id in enumerate(update.token_ids, 1):
            if token_id in self._end_ids and self._num_tokens + length > self._params.min_tokens:
                return replace(update, token_ids=update.token_ids[:length], finish_reason="stop")
        return update

    @property
    def _may_stop(self) -> bool:
        return self._num_tokens > self._params.min_tokens

    def _detokenize(
        self, token_id: int, logprobs: TokenLogprobs | None, delta: Delta, *, is_stop_token: bool
    ) -> Piece:
        """Adds a token to `delta` and returns its text."""
        start = self._num_chars
        self._num_tokens += 1
        delta.token_ids.append(token_id)
        delta.text_offsets.append(start)
        if logprobs is not None:
            delta.logprobs.append(logprobs)
        is_excluded = is_stop_token and not self._params.include_stop_str_in_output
        if is_excluded or self._detokenizer.skips(token_id):
            return Piece(self._stops.special_tokens.get(token_id, ""), is_hidden=True)
        text = self._detokenizer.add(token_id)
        self._num_chars += len(text)
        end = self._num_chars + self._detokenizer.is_inside_character
        ends_answer = token_id in self._stops.answer_token_ids and self._may_stop
        if end > start and (ends_answer or logprobs is not None):
            self._answer.spans.append(
                _TokenSpan(start, end, logprobs, token_id if ends_answer else None)
            )
        return Piece(text, self._markers.get(token_id))

    def _parse(self, pieces: Iterable[Piece], delta: Delta) -> _Stop | None:
        """Parses pieces into `delta`, and returns the stop that the answer reached, if any."""
        for text, marker, _, is_mid_grammar in pieces:
            self._num_parsed += len(text)
            events: list[Event]
            if self._parser is None:
                events = [Text(text, self._num_parsed)]
            else:
                events = self._parser.add(text, marker)
            if (
                stop := self._apply_events(events, delta, may_start=not is_mid_grammar)
            ) is not None:
                return stop
        return None

    def _apply_events(
        self, events: Iterable[Event], delta: Delta, *, may_start: bool
    ) -> _Stop | None:
        for event in events:
            num_tokens, self._num_assigned = self._num_tokens - self._num_assigned, self._num_tokens
            if not isinstance(event, Text):
                self._add_to_call(event, delta)
            elif event.is_reasoning:
                self._answer.skip_to(event.end)
                delta.add(Reasoning(event.text))
                delta.num_reasoning_tokens += num_tokens
            else:
                stop = self._answer.add(event, delta, may_stop=self._may_stop, may_start=may_start)
                if stop is not None:
                    return stop
        return None

    def _add_to_call(self, event: ToolCall | ToolCallEnd, delta: Delta) -> None:
        if isinstance(event, ToolCallEnd):
            self._is_last_call_complete = event.is_complete
        elif event.id is not None:
            self._answer.pause_for_call(delta)
        delta.add(event)

    def _finish(self, delta: Delta, update: RequestUpdate, stop: _Stop | None) -> Delta:
        self._answer.finish(delta)
        delta.finish_reason = update.finish_reason if stop is None else "stop"
        delta.stop_reason = stop
        for call in self._parser.drafted_calls() if self._parser else ():
            self._add_to_call(call, delta)
            self._add_to_call(ToolCallEnd(is_complete=True), delta)
        if self._is_last_call_complete and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        return delta


def response_parser(structure: ResponseStructure, tokens: Collection[str]) -> ResponseParser | None:
    """Returns the parser of a response, or None if all of it is the answer."""
    if structure.response_template is not None:
        return ResponseTemplateParser(structure, tokens)
    if structure.is_harmony:
        return HarmonyParser(structure, tokens)
    return TagParser(structure, tokens) if structure.markers else None
