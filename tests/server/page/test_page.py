"""The chat page in Chromium. `ci/install-chromium.sh` installs it."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.page.proxy import chunk, run_proxy
from tests.support.servers import TIMEOUT

pytestmark = pytest.mark.slow

MARKUP = '<img src="x" onerror="document.title = 1"><b>bold</b>'
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PLAIN_HOST = "chat.test"
"""A host name that Chromium maps to loopback, but does not treat as a secure origin."""
CODE = f"def f():\n\tif a < b:\n\n        return '{MARKUP}'  # {'long ' * 30}end"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Chromium is not on PATH; ci/install-chromium.sh installs it"
    expect.set_options(timeout=1000 * TIMEOUT)
    args = [*NO_NETWORK, "--no-proxy-server", f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=args)
        browser.new_context().new_page()  # tests share its window: a new one costs twice a tab
        yield browser


@pytest.fixture
def page(browser):
    (context,), errors = browser.contexts, []
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    yield page
    blank, *tabs = context.pages
    origins = {"/".join(tab.url.split("/")[:3]) for tab in tabs}
    for tab in tabs:
        tab.close()
    devtools = context.new_cdp_session(blank)
    for origin in origins:
        storage = {"origin": origin, "storageTypes": "local_storage"}
        devtools.send("Storage.clearDataForOrigin", storage)
    assert errors == []


@pytest.fixture
def proxy(server):
    with run_proxy(server) as proxy:
        yield proxy


def add_request_fields(page, **fields):
    """Adds fields to the page's requests, so that the tiny model says what a test needs."""
    bodies = []

    def add_fields(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route("**/v1/chat/completions", add_fields)
    return bodies


def send_message(page, text):
    message_box(page).fill(text)
    page.keyboard.press("Enter")


def message_box(page):
    return page.get_by_label("Message")


def button(page, name):
    return page.get_by_role("button", name=name)


def visit(page, url):
    page.goto(url)
    expect(page.locator("#model")).to_have_text("tiny")
    return page


def converse(page, proxy, question, answer):
    proxy.reply(answer).finish()
    send_message(page, question)
    expect(page.locator(".content").last).to_have_text(answer)
    expect(button(page, "Send")).to_be_visible()


def begin_reply(page, proxy, question, start):
    stream = proxy.reply(start)
    send_message(page, question)
    expect(page.locator(".content").last).to_have_text(start)
    return stream


def expect_chat(page, *texts):
    expect(page.locator(".user, .content")).to_have_text(list(texts))


def last_sent(proxy):
    return [message["content"] for message in proxy.bodies[-1]["messages"]]


def stored(page, area="localStorage"):
    return page.evaluate(f"Object.values({area})")


def test_a_conversation_is_text_and_nothing_is_loaded_from_elsewhere(server, page):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    bodies = add_request_fields(page, structured_outputs={"choice": [MARKUP]})
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("tiny")
    for turn in (1, 2):
        send_message(page, MARKUP)
        expect(page.locator(".assistant .content")).to_have_text([MARKUP] * turn)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    expect(page.locator(".user")).to_have_text([MARKUP] * 2)
    assert (page.locator("main img, main b").count(), page.title()) == (0, "Ferrule")
    assert [message["role"] for message in bodies[1]["messages"]] == ["user", "assistant", "user"]
    assert all(url.startswith(server.url) for url in urls)

    page.get_by_role("button", name="Clear").click()
    send_message(page, "Again")
    expect(page.locator(".assistant .content")).to_have_text([MARKUP])
    assert bodies[2]["messages"] == [{"role": "user", "content": "Again"}]


def test_speed_and_kv_use_are_live_and_stop_aborts(server, page):
    add_request_fields(page, logit_bias={3: 100})
    page.goto(server.url)
    expect(page.locator("#kv")).to_have_text("0.0% (0 blocks)")
    send_message(page, "Go on")
    expect(page.locator("#speed")).to_have_text(re.compile(r"^[1-9]\d*\.\d$"))
    expect(page.locator("#kv")).to_have_text(re.compile(r"\([1-9]\d* blocks"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.locator("#kv")).to_have_text("0.0% (0 blocks)")


def test_it_asks_for_the_key_and_shows_reasoning_under_a_prefix(guarded, page):
    add_request_fields(page, reasoning_effort="high", logit_bias={3: 100}, max_tokens=3)
    page.goto(f"{guarded.url}/llm/")
    for key, complaint in [("wrong", "needs an API key"), ("first-key", "refused that key")]:
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("guarded")
    send_message(page, "Hello")
    expect(page.locator(".reasoning")).to_have_text("!!!")
    expect(page.locator(".note")).to_contain_text("length limit")
    kept = [*stored(page), *stored(page, "sessionStorage"), page.url, *page.context.cookies()]
    assert "first-key" not in str(kept)


def test_a_failure_in_mid_reply_keeps_the_question_the_reply_and_the_draft(proxy, page):
    visit(page, proxy.url)
    error = {"error": {"message": "the logits are not finite"}}
    chat = []
    for last_events, explanation in [([], "cannot be reached"), ([error], "failed while")]:
        chat += [f"Question {len(chat)}", "Half of"]
        stream = begin_reply(page, proxy, *chat[-2:])
        page.keyboard.type("x")
        stream.send(*last_events).drop()
        expect(button(page, "Send")).to_be_visible()
        expect_chat(page, *chat)
        expect(page.get_by_role("alert")).to_contain_text(explanation)
        expect(page.locator(".note").last).to_contain_text("Interrupted")
        expect(message_box(page)).to_have_value("x")
    converse(page, proxy, "Go on", "the answer")
    assert last_sent(proxy) == [*chat, "Go on"]
    expect(page.get_by_role("alert")).to_be_hidden()


def test_stop_by_keyboard_returns_the_focus_to_the_box(proxy, page):
    begin_reply(visit(page, proxy.url), proxy, "Question", "Half of")
    page.keyboard.press("Tab")
    expect(button(page, "Stop")).to_be_focused()
    page.keyboard.press("Enter")
    expect(message_box(page)).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    expect_chat(page, "Question", "Half of")

    stream = begin_reply(page, proxy, "Another", "All of it")
    page.keyboard.press("Tab")
    stream.finish()
    expect(message_box(page)).to_be_focused()


def test_clear_can_be_undone_after_a_reload_and_after_more_was_said(proxy, page):
    converse(visit(page, proxy.url), proxy, "One", "1")
    begin_reply(page, proxy, "Two", "2")
    message_box(page).fill("Draft")
    button(page, "Clear").dblclick()
    expect_chat(page)
    expect(button(page, "Undo")).to_be_visible()
    assert [json.loads(record) for record in stored(page)] == [{"version": 1, "value": "Draft"}]
    page.reload()
    converse(page, proxy, "Three", "3")
    assert last_sent(proxy) == ["Three"]
    button(page, "Undo").click()
    expect_chat(page, "One", "1", "Two", "2", "Three", "3")
    expect(button(page, "Undo")).to_be_hidden()
    expect(message_box(page)).to_be_focused()


def test_a_double_click_on_send_gives_one_whole_reply(proxy, page):
    stream = proxy.reply("Half")
    message_box(visit(page, proxy.url)).fill("Question")
    button(page, "Send").dblclick(delay=30)
    stream.send(chunk(content=" and half")).finish()
    expect(button(page, "Send")).to_be_visible()
    expect_chat(page, "Question", "Half and half")
    expect(page.locator(".note")).to_be_hidden()
    expect(message_box(page)).to_be_focused()
    assert len(proxy.bodies) == 1


def test_the_chat_and_the_draft_survive_a_reload_in_mid_reply_and_a_closed_tab(proxy, page):
    converse(visit(page, proxy.url), proxy, "One", "1")
    begin_reply(page, proxy, "Two", "Half of")
    message_box(page).fill("A draft\n  of two lines")

    def expect_all(tab):
        expect_chat(tab, "One", "1", "Two", "Half of")
        expect(tab.locator(".note").last).to_contain_text("Interrupted")
        expect(message_box(tab)).to_have_value("A draft\n  of two lines")

    page.reload()
    expect_all(page)
    page.close()
    later = visit(page.context.new_page(), proxy.url)
    expect_all(later)
    converse(later, proxy, "Three", "3")
    assert last_sent(proxy) == ["One", "1", "Two", "Half of", "Three"]


def test_a_question_without_an_answer_is_kept_and_leaves_no_empty_turn(proxy, page):
    proxy.reply()
    send_message(visit(page, proxy.url), "Stopped early")
    proxy.wait_until_asked()
    button(page, "Stop").click()
    expect(message_box(page)).to_have_value("Stopped early")
    expect_chat(page)
    expect(page.locator("#latency")).to_have_text("–")  # noqa: RUF001

    refusal = proxy.refuse(429)
    send_message(page, "Refused")
    page.keyboard.type("Next")
    refusal.drop()
    expect(page.get_by_role("alert")).to_contain_text("busy")
    expect_chat(page, "Refused", "")
    expect(message_box(page)).to_have_value("Next")
    converse(page, proxy, "Next", "1")
    assert last_sent(proxy) == ["Next"]
    proxy.reply("2").finish()
    button(page, "Try again").click()
    expect_chat(page, "Next", "1", "Refused", "2")


@pytest.mark.extended
def test_two_tabs_share_the_chat_and_keep_their_own_drafts(proxy, page):
    message_box(visit(page, proxy.url)).fill("First draft")
    other = visit(page.context.new_page(), proxy.url)
    second = begin_reply(other, proxy, "One", "1")
    expect(message_box(page)).to_have_value("First draft")
    expect_chat(page, "One", "1")
    first = begin_reply(page, proxy, "Two", "2")
    for stream in (first, second):
        stream.send(chunk(content="!")).finish()
    tabs = {"First draft": page, "Second draft": other}
    for draft, tab in tabs.items():
        expect(button(tab, "Send")).to_be_visible()
        message_box(tab).fill(draft)
    button(other, "Clear").click()
    expect_chat(page)
    button(page, "Undo").click()
    expect(button(other, "Undo")).to_be_hidden()
    for draft, tab in tabs.items():
        tab.reload()
        expect_chat(tab, "One", "1!", "Two", "2!")
        expect(message_box(tab)).to_have_value(draft)


@pytest.mark.extended
def test_blocked_storage_is_named_and_leaving_asks_first(proxy, page):
    page.add_init_script("""for (const area of ["localStorage", "sessionStorage"]) {
        Object.defineProperty(window, area, { get() { throw new DOMException("denied"); } });
    }""")
    converse(visit(page, proxy.url), proxy, "One", "1")
    expect(page.get_by_text("not being saved")).to_be_visible()
    button(page, "Clear").click()
    button(page, "Undo").click()
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    asked.value.dismiss()
    expect_chat(page, "One", "1")


@pytest.mark.extended
def test_full_storage_is_named_until_there_is_room(proxy, page):
    converse(visit(page, proxy.url), proxy, "Long " * 100, "1")
    page.evaluate("""() => {
        for (let size = 2 ** 23; size >= 1; size /= 2) {
            try { localStorage.setItem(size, "x".repeat(size)); } catch {}
        }
    }""")
    message_box(page).fill("Draft")
    expect(page.get_by_text("not being saved")).to_be_visible()
    button(page, "Clear").click()
    expect(page.get_by_text("not being saved")).to_be_hidden()
    page.reload()
    expect(message_box(page)).to_have_value("Draft")


@pytest.mark.extended
def test_records_that_are_damaged_or_of_another_version_are_left_alone(proxy, page):
    converse(visit(page, proxy.url), proxy, "One", "1")
    (record,) = map(json.loads, stored(page))
    newer = {"version": 2, "value": record["value"] | {"key": "turn:0"}}
    strays = [json.dumps(newer), "{", "null", '{"version": 1, "value": {"question": 3}}']
    page.evaluate("all => all.forEach((v, i) => localStorage[`ferrule:/:turn:${i}`] = v)", strays)
    page.reload()
    expect_chat(page, "One", "1")
    button(page, "Clear").click()
    assert sorted(stored(page)) == sorted(strays)


def test_a_full_context_is_explained(server, page):
    add_request_fields(page, messages=[{"role": "user", "content": "a" * 2**18}])
    send_message(visit(page, server.url), "Hello")
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("too long for the model's context of 262144 tokens. Shorten it")
    expect(message_box(page)).to_have_value("Hello")


def test_a_reply_that_ends_by_length_says_which_limit_it_met(proxy, page):
    visit(page, proxy.url)
    for total_tokens, advice in [(9, "Ask for the rest"), (2**18, "context is full. Press Clear")]:
        proxy.reply("Half of").finish("length", total_tokens)
        send_message(page, "Question")
        expect(page.locator(".note").last).to_contain_text(advice)
    proxy.refuse(400, code="context_length_exceeded").drop()
    send_message(page, "More")
    expect(page.get_by_role("alert")).to_contain_text("press Clear to start a new chat")


def test_a_server_that_is_down_is_explained_and_sending_again_works(proxy, page):
    page.route("**/v1/**", lambda route: route.abort("connectionrefused"))
    page.goto(proxy.url)
    expect(page.get_by_role("alert")).to_contain_text("Check that it is running")
    send_message(page, "Hello")
    expect(message_box(page)).to_have_value("Hello")
    expect(page.get_by_role("alert")).to_contain_text("Check that it is running")
    page.unroute("**/v1/**")
    converse(page, proxy, "Hello", "Hi")
    expect(page.locator("#model")).to_have_text("tiny")


def test_each_refusal_says_how_to_go_on(proxy, page):
    visit(page, proxy.url)
    for status, message, advice in [
        (413, MARKUP, "Shorten the message"),
        (429, MARKUP, "Wait a moment"),
        (500, MARKUP, "look at the server's log"),
        (503, MARKUP, "once it is back"),
        (502, None, "could not reach the server"),
        (200, None, "check where it sends requests"),
    ]:
        proxy.refuse(status, message).drop()
        send_message(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text(advice)
        expect(page.get_by_role("alert")).to_contain_text(message or advice)
        expect(message_box(page)).to_have_value("Hello")
        expect_chat(page)


def test_a_proxy_that_the_server_does_not_know_is_explained(proxy, page):
    send_message(visit(page, proxy.url.replace("127.0.0.1", PLAIN_HOST)), "Hello")
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("does not accept requests from this address")
    expect(alert).to_contain_text(re.compile("Details: .*--allowed-origins"))


def test_a_key_with_stray_characters_is_explained_and_can_be_corrected(guarded, page):
    page.goto(f"{guarded.url}/llm/")
    for key, complaint in [
        ("\u201cfirst-key\u201d", "a quotation mark (\u201c)"),
        ("first\u2013key", "an unusual character (\u2013)"),
        ("first-key\u200b", "an invisible one"),
        ('"first-key"', 'a quotation mark (")'),
        ("first\x01-key", "an invisible one"),
    ]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.get_by_label("API key")).to_have_value(key)
    page.keyboard.type("first-key\n")
    expect(page.locator("#model")).to_have_text("guarded")
    expect(message_box(page)).to_be_focused()


def test_a_model_that_cannot_chat_is_explained(proxy, page):
    models = {"data": [{"id": "tiny", "tasks": ["embed", "score"]}]}
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    visit(page, proxy.url)
    expect(page.get_by_role("alert")).to_contain_text("cannot chat; it can embed and score")
    expect(page.get_by_role("alert")).to_contain_text("Use /v1/embeddings, /v1/rerank or /score.")
    expect(message_box(page)).to_be_hidden()


def test_it_fits_320_pixels(proxy, page):
    page.set_viewport_size({"width": 320, "height": 480})
    stream = proxy.reply(f"{'word' * 50}\n```{'language' * 9}\n{CODE}\n```\nThe end")
    send_message(visit(page, proxy.url), "word" * 50)

    def expect_to_fit(*names):
        for control in (message_box(page), *(button(page, name) for name in names)):
            expect(control).to_be_in_viewport(ratio=1)
        assert page.evaluate("""[...document.querySelectorAll("html, main, header, footer")]
            .every((part) => part.scrollWidth <= 320)""")

    expect(page.locator(".content")).to_contain_text("The end")
    expect_to_fit("Clear", "Stop")
    stream.drop()
    expect_to_fit("Clear", "Send")
    expect(page.locator(".note")).to_be_in_viewport()


@pytest.mark.parametrize(
    "host", ["127.0.0.1", pytest.param(PLAIN_HOST, marks=pytest.mark.extended)]
)
def test_code_is_set_as_code_and_can_be_copied_while_it_streams(proxy, page, host):
    visit(page, proxy.url.replace("127.0.0.1", host))
    assert page.evaluate("isSecureContext") == (host != PLAIN_HOST)
    stream = proxy.reply(*f"Call `f()`, {MARKUP}:\n```{MARKUP}\n{CODE}\n```\nand")
    send_message(page, "Code, please")
    expect(page.locator(".content")).to_contain_text(re.compile("and$"))
    expect(page.locator(".content code")).to_have_text(["f()", CODE])
    assert (page.locator("main img, main b").count(), page.title()) == (0, "Ferrule")
    button(page, "Copy").press("Enter")
    expect(button(page, "Copied")).to_be_visible()
    stream.send(chunk(content=" so on")).finish()
    expect(page.locator(".content")).to_contain_text("and so on")
    expect(button(page, "Cop")).to_be_focused()
    message_box(page).press("ControlOrMeta+v")
    expect(message_box(page)).to_have_value(CODE)


def test_fences_are_found_as_models_write_them(proxy, page):
    visit(page, proxy.url)
    for reply, blocks in [
        ("```\na\n```\ntext\n~~~sh\nb\n~~~", ["a", "b"]),
        ("````md\n```py\na\n```\n````", ["```py\na\n```"]),
        ("1. Run:\n   ```sh\n   a\n     b\n   ```\n2. ```\n   c\n   ```\nDone", ["a\n  b", "c"]),
        ("```c\r\na\r\n\r\nb\r\n```\r\n", ["a\n\nb"]),
        ('```py\n"""\n    ```\n"""\n```', ['"""\n    ```\n"""']),
        ("```one line``` and a lone ` mark", []),
        ("Cut off:\n```js\nlet a", ["let a"]),
    ]:
        pieces = page.evaluate("async (t) => (await import('./markdown.js')).splitCode(t)", reply)
        assert [piece["text"] for piece in pieces if piece["kind"] == "block"] == blocks
