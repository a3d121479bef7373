"""The thinking budget in each format of reasoning, from a request to the parsed reply."""

import pytest

from ferrule.core.errors import InvalidRequestError
from ferrule.core.thinking_budget import ThinkingTracker, TokenBytes
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.options import TextOptions
from ferrule.frontend.params import RequestOptions, SamplingParams
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tool_formats import GEMMA4, HARMONY, HERMES
from tests.support import tool_formats as formats
from tests.support.scripted_chat import ScriptedModel, joined

ANALYSIS = "<|channel|>analysis<|message|>"
CALL = "commentary to=functions.now json<|message|>{}<|call|>"
# A format of calls, the markers that its template shows, and the start of a reply that reasons.
FAMILIES = {
    "qwen": (HERMES, "<think></think>", "<think>"),
    "mistral": (HERMES, "[THINK][/THINK]", "[THINK]"),
    "gemma4": (GEMMA4, "<|channel>thought<channel|>", "<|channel>thought"),
    "harmony": (HARMONY, f"{ANALYSIS}<|end|><|return|>", ANALYSIS),
}


def model_of(family, has_tokens=True):
    tool_format, markers, _ = FAMILIES[family]
    text = f"{{# {markers} #}}{formats.TEMPLATES[tool_format]}"
    return ScriptedModel(formats.source_for(text, has_tokens=has_tokens), text)


def reply(model, script, **fields):
    """Returns the reply of a model that writes each part of `script` until a mask stops it."""
    state, tokenizer = model.chat(thinking_token_budget=5, **fields), model.tokenizer
    token_bytes = TokenBytes(list(map(tokenizer.token_bytes, range(len(tokenizer.source)))))
    tracker, output = ThinkingTracker(state.prompts[0].thinking_budget, token_bytes), []

    def allowed():
        mask, every = tracker.allowed_tokens(None), range(len(token_bytes.by_id))
        return [i for i in every if mask is None or mask[i // 8] >> i % 8 & 1]

    def write(token_id):
        output.append(token_id)
        tracker.accept_token(token_id)

    for part in script:
        for token_id in model.ids(part):
            if token_id not in allowed():
                break
            write(token_id)
        while len(forced := allowed()) == 1:
            write(*forced)
    return joined(*model.run_script(state, output))


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_reasoning_is_cut_and_the_answer_follows(family, has_tokens):
    whole = reply(model_of(family, has_tokens), [FAMILIES[family][2] + "Well, then", "Yes, I am."])
    assert (whole.reasoning, whole.text) == ("Well,", "Yes, I am.")


def test_harmony_may_call_a_tool_after_its_budget_and_may_not_reason_again():
    script = [ANALYSIS + "Well, then", "analysis<|message|>And", CALL]
    whole = reply(model := model_of("harmony"), script, tools=formats.TOOLS)
    assert model.tokenizer.decode(whole.token_ids).count(ANALYSIS) == 1
    assert (whole.reasoning, whole.text, formats.values_of(whole)) == ("Well,", "", [("now", {})])


def test_harmonys_answer_is_not_cut_if_the_end_marker_is_missing():
    whole = reply(
        model_of("harmony"), [ANALYSIS + "Hm<|start|>assistant<|channel|>final<|message|>Yes"]
    )
    assert (whole.reasoning, whole.text) == ("Hm", "Yes")


def test_later_spans_of_reasoning_share_the_budget():
    start = FAMILIES["gemma4"][2]
    whole = reply(model_of("gemma4"), [f"{start}Hm<channel|>One.{start}Well", "Two."])
    assert (whole.reasoning.split(), whole.text) == (["HmWe"], "One.Two.")


def test_a_model_that_does_not_reason_has_no_budget():
    assert (
        formats.model_for(HERMES).chat(thinking_token_budget=5).prompts[0].thinking_budget is None
    )


@pytest.mark.parametrize(
    ("markers", "parser", "opening"),
    [("</think>", "none", "<think>"), ("<think>", "none", ""), ("", "auto", "<think>")],
)
def test_reasoning_that_stays_in_the_answer_has_a_budget_too(markers, parser, opening):
    text = formats.TEMPLATES[HERMES] + markers.replace("</think>", "{# </think> #}")
    source = formats.source_for(text, extra="<think></think>")
    config = ParserConfig.of(Tokenizer(source, text), TextOptions(reasoning_parser=parser))
    model = ScriptedModel(source, text, parser_config=config)
    assert reply(model, [opening + "Well, then", "Yes"]).text == "Well,\nYes"
    # A grammar then holds from the first token on, and leaves no reasoning to end.
    constrained = model.chat(thinking_token_budget=5, structured_outputs={"regex": ".*"})
    assert constrained.prompts[0].thinking_budget is None


@pytest.mark.parametrize("is_described", [False, True])
def test_a_budget_is_refused_if_the_model_reasons_between_unknown_markers(is_described):
    text = formats.TEMPLATES[HERMES] + ("" if is_described else "<acme:think>")
    source = formats.source_for(text)
    if is_described:
        thinking = {"open_pattern": r"<plan \d>", "close": "</plan>"}
        source.response_template = {"start_anchor": "<start>", "fields": {"thinking": thinking}}
    model, params = ScriptedModel(source, text), SamplingParams(thinking_token_budget=5)
    with pytest.raises(InvalidRequestError, match="thinking_token_budget: this model"):
        model.chat(thinking_token_budget=5)
    with pytest.raises(InvalidRequestError, match="thinking_token_budget: this model"):
        model.input_processor.completion(["Hi"], params, RequestOptions())
