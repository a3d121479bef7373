"""A stand-in for a model that follows a response's grammar at random."""

from functools import partial
from itertools import count
from random import Random

import numpy as np

from ferrule import SamplingParams
from ferrule.core.request import RequestLimits, RequestUpdate
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.delta import Delta
from ferrule.frontend.input_processor import InputProcessor, ProcessorConfig
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.structured_output.matcher import Matcher, Vocabulary
from ferrule.frontend.structured_output.translate import translate
from ferrule.frontend.tokenizer import Tokenizer
from tests.support.scripted_chat import TEMPLATE

END = 2
NUM_PLAIN_TOKENS = 259


class RandomModel:
    """Picks any token that the grammar allows. Each of `words` is likely, and so is a marker."""

    def __init__(self, source, parser_config, words=()):
        self.tokenizer = Tokenizer(source, TEMPLATE)
        self._size = size = len(source)
        self._loaded = Vocabulary(source.backend_tokenizer.to_str(), size, size, (END,)).load()
        text = ProcessorConfig(self.tokenizer, parser_config, {})
        self._input_processor = InputProcessor(text, RequestLimits(size, 2**16, 5))
        self._words = [self.tokenizer.encode(word).token_ids for word in words]
        self._matchers = {}

    def start(self, params=None, effort=None, **chat):
        chat = {"messages": [{"role": "user", "content": "Hi"}]} | chat
        chat = ChatRequest(chat_template_kwargs={"reasoning_effort": effort}, **chat)
        request_state = self._input_processor.chat(
            chat, SamplingParams(structured_outputs=params), RequestOptions()
        )
        request_state.start(count())
        return request_state, self.compile(request_state.grammar)

    def compile(self, grammar):
        """Compiles a grammar in this process, without the compile check."""
        if grammar.source not in self._matchers:
            build = partial(Matcher.compile, self._loaded, model_size=self._size)
            self._matchers[grammar.source] = build(translate(grammar.source, build)[0])
        return self._matchers[grammar.source].copies(1)[0]

    def reply(self, seed, wanted="", **request):
        """Writes `wanted` while the grammar allows it, then prefers tokens that end something."""
        (request_state, matcher), whole, random = self.start(**request), Delta(0), Random(seed)
        pieces = [wanted] if isinstance(wanted, str) else wanted
        script = [token_id for each in pieces for token_id in self.tokenizer.encode(each).token_ids]
        while whole.finish_reason is None:
            bits = np.unpackbits(np.frombuffer(matcher.allowed_tokens(), "u1"), bitorder="little")
            if not (script and bits[script[0]]):
                words = [word for word in self._words if bits[word[0]]]
                script = list(random.choice(words)) if words and random.random() < 0.7 else []
            if script:
                token_id = script.pop(0)
            else:
                allowed = bits.nonzero()[0].tolist()
                weights = [100 if i == END or i >= NUM_PLAIN_TOKENS else 1 for i in allowed]
                (token_id,) = random.choices(allowed, weights)
            matcher.advance(token_id)
            reason = "stop" if token_id == END else None
            whole.extend(request_state.accept(RequestUpdate(0, [token_id], reason)))
            assert len(whole.token_ids) < 8000, self.tokenizer.decode(whole.token_ids[:500])
        return whole
