"""Turns the engine's updates for one choice into deltas, a token at a time.

token -> text -> stops that name a special token or marker -> parser -> reasoning, tool calls
                                                                  `-> answer -> other stops
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ferrule.core.request import RequestUpdate, TokenLogprobs
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.parser import Event, ReplyParser, Text
from ferrule.frontend.chat.reader import SPACE
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.delta import Delta, ToolCall
from ferrule.frontend.detokenizer import IncrementalDetokenizer, num_prefix_spaces
from ferrule.frontend.stops import Piece, PieceMatcher, StopMatcher, Stops
from ferrule.frontend.tokenizer import Tokenizer

_MOST_PENDING_BYTES = 3

_Stop = str | int
"""A stop string, or a stop token's id."""


class _Span(NamedTuple):
    """The characters that a token has bytes in, counted in all that the model wrote."""

    start: int
    end: int
    logprobs: TokenLogprobs | None
    stop_token_id: int | None


class _Answer:
    """Ends the answer at a stop, and sends each token's logprobs along with its text."""

    def __init__(self, stops: Stops, *, keep_stop: bool, may_call: bool) -> None:
        self.spans: deque[_Span] = deque()
        """Tokens whose text the parser has not placed yet."""
        self._matcher = StopMatcher(stops.in_answer, keep_match=keep_stop)
        self._keep_stop = keep_stop
        self._may_call = may_call
        self._space: list[str] = []  # ends the text so far, and is dropped if a call follows
        self._unsent: deque[tuple[int, TokenLogprobs]] = deque()  # by offset in the answer
        self._num_chars = 0
        self._num_sent = 0

    def add(self, part: Text, delta: Delta, *, may_stop: bool, may_start: bool) -> _Stop | None:
        """Returns the stop string or stop token if the answer has reached one."""
        text, end, _ = part
        start, stop_token_id = end - len(text), None
        self.pass_over(start)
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

    def pass_over(self, end: int) -> None:
        """Forgets the tokens before `end`, which are no part of the answer."""
        while self.spans and self.spans[0].end <= end:
            self.spans.popleft()

    def pause_for_call(self, delta: Delta) -> None:
        self._release(self._matcher.flush(), delta)
        self._space.clear()
        self._unsent.clear()
        self._num_chars = self._num_sent

    def finish(self, delta: Delta) -> None:
        self._send("".join(self._space) + self._matcher.flush(), delta)

    def _release(self, text: str, delta: Delta) -> None:
        if words := (text.rstrip(SPACE) if self._may_call else text):
            self._send("".join(self._space) + words, delta)
            self._space.clear()
        if space := text[len(words) :]:
            self._space.append(space)

    def _send(self, text: str, delta: Delta) -> None:
        delta.text += text
        self._num_sent += len(text)
        while self._unsent and self._unsent[0][0] < self._num_sent:
            delta.text_logprobs.append(self._unsent.popleft()[1])


class ChoiceProcessor:
    """One choice's output. Its work for a token does not grow with the text or with the stops."""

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
        self._tokenizer = tokenizer
        self._params = params
        self._stops = stops
        found = ((tokenizer.added_id(marker), marker) for marker in structure.markers)
        self._markers = {token_id: marker for token_id, marker in found if token_id is not None}
        self._decoder = IncrementalDetokenizer(
            tokenizer, skip_special_tokens=params.skip_special_tokens, kept_ids=self._markers
        )
        keep_stop = params.include_stop_str_in_output
        self._matcher = PieceMatcher(stops.anywhere, keep_match=keep_stop)
        self._parser = ReplyParser(structure, self._markers.values()) if structure.markers else None
        self._answer = _Answer(stops, keep_stop=keep_stop, may_call=structure.calls is not None)
        self._is_at_start = structure.starts_a_text
        self._has_calls = False
        self._num_tokens = 0
        self._num_chars = 0
        self._num_passed_on = 0  # characters; fewer while a stop string may be under way
        for token_id in prompt_token_ids[-_MOST_PENDING_BYTES:]:  # it may end inside a character
            self._decoder.add(token_id)

    def feed(self, update: RequestUpdate) -> Delta:
        """Tokens after a stop are dropped, and so is a character left unfinished."""
        delta = Delta(
            self.index, is_first=self._num_tokens == 0, prompt_logprobs=update.prompt_logprobs
        )
        stop: _Stop | None = None
        for position, token_id in enumerate(update.token_ids):
            is_end = update.finish_reason == "stop" and position == len(update.token_ids) - 1
            logprobs = None if update.logprobs is None else update.logprobs[position]
            piece = self._spell(token_id, logprobs, delta, is_end=is_end)
            if update.is_mid_grammar:
                piece = piece._replace(is_mid_grammar=True)
            pieces, stop = self._matcher.add(piece, may_stop=self._may_stop)
            if is_end and token_id in self._params.stop_token_ids:
                stop = token_id
            if (in_answer := self._pass_on(pieces, delta)) is not None:
                return self._finish(delta, update, in_answer)
            if stop is not None:
                break
        if stop is None and update.finish_reason is None:
            return delta
        in_answer = self._pass_on(self._matcher.flush(), delta)
        if in_answer is None and self._parser is not None:
            in_answer = self._apply(self._parser.end(), delta, may_start=not update.is_mid_grammar)
        return self._finish(delta, update, stop if in_answer is None else in_answer)

    @property
    def _may_stop(self) -> bool:
        return self._num_tokens > self._params.min_tokens

    def _spell(
        self, token_id: int, logprobs: TokenLogprobs | None, delta: Delta, *, is_end: bool
    ) -> Piece:
        """Counts the token, in `delta` too, and returns its text."""
        start = self._num_chars
        self._num_tokens += 1
        delta.token_ids.append(token_id)
        delta.text_offsets.append(start)
        if logprobs is not None:
            delta.logprobs.append(logprobs)
        is_left_out = is_end and not self._params.include_stop_str_in_output
        if is_left_out or self._decoder.skips(token_id):
            return Piece(self._stops.special_tokens.get(token_id, ""), is_hidden=True)
        text = self._decoder.add(token_id)
        if text and self._is_at_start:
            self._is_at_start = False
            text = text[num_prefix_spaces(self._tokenizer, token_id, text) :]
        self._num_chars += len(text)
        end = self._num_chars + self._decoder.is_inside_character
        is_stop = token_id in self._stops.answer_token_ids and self._may_stop
        if end > start and (is_stop or logprobs is not None):
            self._answer.spans.append(_Span(start, end, logprobs, token_id if is_stop else None))
        return Piece(text, self._markers.get(token_id))

    def _pass_on(self, pieces: Iterable[Piece], delta: Delta) -> _Stop | None:
        """Returns the stop that the answer reached, if any."""
        for text, marker, _, is_mid_grammar in pieces:
            self._num_passed_on += len(text)
            events: list[Event] = [Text(text, self._num_passed_on)]
            if self._parser is not None:
                events = self._parser.add(text, marker)
            if (stop := self._apply(events, delta, may_start=not is_mid_grammar)) is not None:
                return stop
        return None

    def _apply(self, events: Iterable[Event], delta: Delta, *, may_start: bool) -> _Stop | None:
        for event in events:
            if isinstance(event, ToolCall):
                self._has_calls = True
                self._answer.pause_for_call(delta)
                delta.add_to_call(event)
            elif event.is_reasoning:
                self._answer.pass_over(event.end)
                delta.reasoning += event.text
            else:
                stop = self._answer.add(event, delta, may_stop=self._may_stop, may_start=may_start)
                if stop is not None:
                    return stop
        return None

    def _finish(self, delta: Delta, update: RequestUpdate, stop: _Stop | None) -> Delta:
        self._answer.finish(delta)
        delta.finish_reason = update.finish_reason if stop is None else "stop"
        delta.stop_reason = stop
        if (parser := self._parser) is not None:
            delta.tool_calls += (drafts := parser.drafted_calls())
            has_whole_calls = (self._has_calls or drafts) and not parser.is_in_arguments
            if has_whole_calls and delta.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        return delta
