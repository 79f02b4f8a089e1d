"""The chat page, in Chromium, against a real server."""

import json

import pytest
from browser import chromium, new_page
from server_cases import MUSING, NO_THINKING, saying

HOSTILE = (
    "<img src=x onerror=window.hit=1><script>window.hit=1</script>\n\n"
    "[a](javascript:window.hit=1) ![b](https://app.example/b.png) [c](data:text/html,x)\n\n"
    '```"><svg/onload=window.hit=1>\n</code><b>\n```'
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


@pytest.fixture
def chat(page, held):
    """The open page. `bodies` has what it sent, and `extra` is added to that on the way."""

    def add_extra(route):
        page.bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(page.bodies[-1] | page.extra))

    page.bodies, page.extra = [], saying("Hi")
    page.route("**/v1/chat/completions", add_extra)
    held.orders.write_text("run")
    page.goto(held.url)
    page.get_by_text("0 / 2,048 tokens").wait_for()
    return page


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def last_answer(page):
    answer = page.locator('.assistant:last-child[aria-busy="false"]')
    answer.wait_for()
    return answer


def test_a_conversation(chat, held):
    send(chat, "One")
    assert last_answer(chat).locator(".content").inner_text() == "Hi"
    chat.extra = saying("**Two**") | MUSING | {"reasoning_effort": "low", "seed": 1}
    send(chat, "And?")
    answer = last_answer(chat)
    assert [message["content"] for message in chat.bodies[-1]["messages"]] == ["One", "Hi", "And?"]
    assert answer.locator("strong").inner_text() == "Two"
    assert not answer.get_by_text("mmmmm").is_visible()
    answer.get_by_text("Reasoning", exact=True).click()
    assert answer.get_by_text("mmmmm").is_visible()

    used = held.send("/v1/chat/completions", chat.bodies[-1] | chat.extra).events[-1]["usage"]
    assert chat.locator("#context").inner_text().strip() == f"{used['total_tokens']} / 2,048 tokens"
    chat.reload()
    assert last_answer(chat).locator("strong").inner_text() == "Two"
    chat.get_by_text("New chat").click()
    assert chat.locator(".message").count() == 0


def test_stop_and_regenerate(chat, held):
    held.orders.write_text("once")
    chat.extra = MUSING | {"reasoning_effort": "none"}
    send(chat, "Go")
    chat.locator('[aria-busy="true"] .content', has_text="m").wait_for()  # shown while it streams
    chat.get_by_role("button", name="Stop").click()
    assert "stopped" in last_answer(chat).locator(".stats").inner_text()
    held.wait_until_idle()

    held.orders.write_text("run")
    chat.extra = {"max_tokens": 600, "ignore_eos": True}
    chat.get_by_text("Regenerate").click()
    assert "600 tokens" in (stats := last_answer(chat).locator(".stats").inner_text())
    assert "tokens/s" in stats and "cut off" in stats
    assert chat.locator(".message").count() == 2 and chat.bodies[0] == chat.bodies[1]


def test_only_changed_settings_are_sent(chat):
    chat.get_by_role("button", name="Settings").click()
    assert chat.get_by_role("slider", name="Top-p").input_value() == "0.9"
    chat.get_by_role("slider", name="Temperature").fill("1.25")
    chat.get_by_label("Seed").fill("0")
    chat.get_by_label("System prompt").fill("Be brief.")
    send(chat, "Go")
    last_answer(chat)
    (body,) = chat.bodies
    assert (body["temperature"], body["seed"], "top_p" in body) == (1.25, 0, False)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_refused_question_does_not_spoil_the_next(chat):
    send(chat, "x" * 3000)
    assert "context" in last_answer(chat).get_by_role("alert").inner_text()
    send(chat, "Shorter")
    assert last_answer(chat).locator(".content").inner_text() == "Hi"


def test_text_never_becomes_markup(chat):
    chat.extra = saying(HOSTILE)
    send(chat, HOSTILE)
    assert "<script>window.hit=1</script>" in last_answer(chat).inner_text()
    assert chat.locator(".user").text_content() == HOSTILE
    assert chat.locator("#log :is(img, script, svg, b)").count() == 0
    assert [a.get_attribute("href") for a in chat.locator("#log a").all()] == [
        "https://app.example/b.png"
    ]
    assert chat.evaluate("window.hit") is None
    with pytest.raises(Exception, match="TrustedHTML"):
        chat.evaluate("document.body.innerHTML = '<b>'")


def test_looking_inside_and_picking_another_token(chat):
    chat.extra = saying("<b>é!")
    send(chat, "<img src=x>")
    last_answer(chat).get_by_text("Look inside").click()
    tokens = chat.locator(".coloured [role=button]")
    assert "".join(tokens.all_text_contents()).startswith("<b>…é!")
    tokens.nth(2).click()
    options = chat.locator(".alternatives button")
    taken = chat.locator(".alternatives .taken").inner_text().split()
    assert taken == [">", tokens.nth(2).get_attribute("title")]
    assert chat.locator("#inside .panel").count() == 5
    assert chat.locator("#inside :is(img, b), #log :is(img, b)").count() == 0

    chat.locator("#inside nav .token").first.click()  # in the prompt there is nothing to pick
    chat.get_by_text("Position 0:").wait_for()
    assert options.count() == 0
    tokens.nth(2).click()
    chat.extra = NO_THINKING | {"max_tokens": 4, "ignore_eos": True}
    picked = options.first.inner_text().split()
    options.first.click()
    last_answer(chat).get_by_text("6 tokens").wait_for()
    assert chat.bodies[-1]["answer_start"][:2] == [ord("<"), ord("b")]
    tokens.nth(2).click()
    assert chat.locator(".alternatives .taken").inner_text().split() == picked
    last_answer(chat).get_by_text("Show as text").click()
    assert chat.locator(".content").inner_text().startswith("<b")


def test_light_and_dark(chat):
    def is_dark():
        return chat.evaluate(
            "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 64"
        )

    assert not is_dark()
    chat.emulate_media(color_scheme="dark")
    assert is_dark()
    chat.get_by_label("Switch between light and dark").click()
    assert not is_dark()


def test_it_asks_for_the_key(page, server):
    page.goto(server.url)
    for title, key in (("needs its API key", "wrong"), ("not the server's", server.key)):
        page.get_by_text(title).wait_for()
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    page.get_by_text("0 / 2,048 tokens").wait_for()
    assert page.get_by_label("Model", exact=True).input_value() == "tiny-llama"


MARKDOWN = {
    "# A *b*\ntext": "<h1>A <em>b</em></h1><p>text</p>",
    "**a *b* c**": "<p><strong>a <em>b</em> c</strong></p>",
    "`*a*` ~~b~~": "<p><code>*a*</code> <del>b</del></p>",
    "snake_case_name, 2 * 3 * 4, 2*3*4": "<p>snake_case_name, 2 * 3 * 4, 2*3*4</p>",
    r"\*a\*, **open": "<p>*a*, **open</p>",
    "- a\n  - b\n\n- c": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>",
    "3. a\n4. b\n\nend": '<ol start="3"><li><p>a</p></li><li><p>b</p></li></ol><p>end</p>',
    "> a\n> > b\n\n---": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "a|b\n-|-:\n1|2": '<tbody><tr><td class="">1</td><td class="right">2</td></tr></tbody>',
    "```py\nif # b": '<span class="keyword">if</span> <span class="comment"># b</span></code>',
    "1. a\n   ````\n   ```\n\n     b\n   ````": "<code>```\n\n  b</code></pre></figure></li></ol>",
    "See https://app.example/a_b_c.": ">https://app.example/a_b_c</a>.</p>",
    "> " * 5000 + "deep": "&gt; deep</p>",
}

RENDER = """async (text) => {
  const { renderMarkdown } = await import("./page/markdown.js");
  const [whole, streamed] = [document.createElement("div"), document.createElement("div")];
  renderMarkdown(whole, text);
  for (let end = Math.max(0, text.length - 99); end <= text.length; end++) {
    renderMarkdown(streamed, text.slice(0, end));
  }
  return [whole.innerHTML, streamed.innerHTML];
}"""


def test_markdown_whole_and_letter_by_letter(chat):
    for text, expected in MARKDOWN.items():
        whole, streamed = chat.evaluate(RENDER, text)
        assert expected in whole and streamed == whole
