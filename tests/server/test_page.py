"""The chat page, in Chromium, against a real server."""

import base64
import io
import json
from itertools import accumulate, pairwise
from random import Random

import pictures
import pytest
from browser import chromium, new_page
from chat_page import (
    PHONE,
    ask,
    button,
    focused,
    last_answer,
    open_chat,
    overflowing,
    prompt,
    ready,
    said,
    send,
)
from PIL import Image
from server_cases import MUSING, NO_THINKING, saying
from serving import serve

HOSTILE = (
    "<img src=x onerror=window.hit=1><script>window.hit=1</script>\n\n"
    "[a](javascript:window.hit=1) ![b](https://app.example/b.png) [c](data:text/html,x)\n\n"
    '```"><svg/onload=window.hit=1>\n</code><b>\n```'
)
ENDLESS = MUSING | {"reasoning_effort": "none"}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser, permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page


@pytest.fixture
def chat(page, held):
    held.orders.write_text("run")
    return open_chat(page, held)


@pytest.fixture(scope="module")
def expect(browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


def begin_endless(chat, held, text):
    """An answer that has streamed its first token, and then stands still."""
    held.orders.write_text("once")
    chat.extra = ENDLESS
    send(chat, text)
    chat.locator('[aria-busy="true"] .content', has_text="m").wait_for()


def meter(chat):
    return chat.locator("#context").inner_text().strip()


def titles(chat):
    return chat.locator("#chats li a")


def test_a_conversation(chat, held):
    ask(chat, "One", "Hi")
    chat.extra = saying("**Two**") | MUSING | {"reasoning_effort": "low", "seed": 1}
    send(chat, "And?")
    answer = last_answer(chat)
    assert [message["content"] for message in chat.bodies[-1]["messages"]] == ["One", "Hi", "And?"]
    assert answer.locator("strong").inner_text() == "Two"
    assert answer.locator(".stats").inner_text().startswith("tiny-llama · ")
    assert not answer.get_by_text("mmmmm").is_visible()
    answer.get_by_text("Reasoning", exact=True).click()
    answer.get_by_text("mmmmm").wait_for()

    used = held.send("/v1/chat/completions", chat.bodies[-1] | chat.extra).events[-1]["usage"]
    assert meter(chat) == f"{used['total_tokens']} / 2,048 tokens"
    chat.reload()
    assert last_answer(chat).locator("strong").inner_text() == "Two"
    chat.get_by_text("New chat").click()
    assert chat.locator(".message").count() == 0 and meter(chat) == "0 / 2,048 tokens"

    chat.get_by_role("button", name="Settings", exact=True).click()
    assert chat.get_by_role("slider", name="Top-p").input_value() == "0.9"
    chat.get_by_role("slider", name="Temperature").fill("1.25")
    chat.get_by_label("Seed").fill("0")
    chat.get_by_label("System prompt").fill("Be brief.")
    ask(chat, "Go", "Hi")
    body = chat.bodies[-1]  # only what was changed is sent
    assert (body["temperature"], body["seed"], "top_p" in body) == (1.25, 0, False)
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}


def test_stop_continue_and_regenerate(chat, held, expect):
    begin_endless(chat, held, "Go")
    button(chat, "Stop").click()
    assert "1 token · stopped" in last_answer(chat).locator(".stats").inner_text()
    length = held.send("/tokenize", {"messages": chat.bodies[0]["messages"], **NO_THINKING})
    assert meter(chat) == f"{length.json['count'] + 1} / 2,048 tokens"
    held.wait_until_idle()

    held.orders.write_text("run")
    chat.extra = ENDLESS | {"max_tokens": 3}
    button(chat, "Continue").click()
    expect(chat.locator(".assistant .content")).to_have_text("mmm")
    chat.extra = {"max_tokens": 300, "ignore_eos": True}
    button(last_answer(chat), "Regenerate").click()
    assert "300 tokens" in (stats := last_answer(chat).locator(".stats").inner_text())
    assert "tokens/s" in stats and "cut off" in stats
    assert chat.locator(".message").count() == 2 and chat.bodies[0] == chat.bodies[2]

    # Stopped before its first token, a new version leaves the old one in place.
    held.orders.write_text("hold")
    button(chat, "Regenerate").click()
    chat.keyboard.press("Escape")
    expect(last_answer(chat).locator(".versions span")).to_have_text("3 / 3")


def test_editing_keeps_every_version(chat, expect):
    ask(chat, "One", "A")
    ask(chat, "Two", "B")
    prompt(chat).fill("half a thought")
    button(chat.locator(".user").first, "Edit").click()
    assert prompt(chat).input_value() == "One"
    ask(chat, "Uno", "C")
    assert said(chat) == ["Uno", "C"] and prompt(chat).input_value() == "half a thought"
    button(chat, "Earlier version").press("Enter")
    assert said(chat) == ["One", "A", "Two", "B"]
    assert focused(chat).get_attribute("aria-label") == "Earlier version"

    button(last_answer(chat), "Edit").click()
    send(chat, "Because")
    assert "edited by you" in last_answer(chat).inner_text() and meter(chat).startswith("over ")
    chat.extra = ENDLESS | {"max_tokens": 2}
    button(chat, "Continue").click()
    expect(last_answer(chat).locator(".content")).to_have_text("Becausemm")
    assert chat.bodies[-1]["messages"][-1] == {"role": "assistant", "content": "Because"}

    button(chat.locator(".user").last, "Edit").click()
    prompt(chat).fill("Due")
    chat.keyboard.press("Escape")
    assert prompt(chat).input_value() == "half a thought"
    chat.reload()
    expect(chat.locator(".message > .content")).to_have_text(["One", "A", "Two", "Becausemm"])
    assert prompt(chat).input_value() == "Due" and chat.locator("#editing").is_visible()
    button(chat, "Unsent: half a thought").click()
    assert prompt(chat).input_value() == "half a thought"


def test_what_fails_loses_nothing(chat, expect):
    ask(chat, "One", "Hi!")
    send(chat, long := "x" * 3000)
    expect(chat.get_by_role("alert")).to_contain_text("context")
    assert prompt(chat).input_value() == long and said(chat) == ["One", "Hi!"]
    ask(chat, "Shorter", "Yes")
    assert said(chat) == ["One", "Hi!", "Shorter", "Yes"]

    last_answer(chat).get_by_text("Look inside").click()
    chat.locator(".coloured .token").nth(1).click()
    chat.down = True
    for act in (
        chat.locator(".alternatives button").nth(1).click,
        button(last_answer(chat), "Regenerate").click,
        lambda: send(chat, "Three"),
    ):
        with chat.expect_event("requestfailed"):
            act()
        expect(chat.get_by_role("alert")).to_contain_text("does not answer")
        assert said(chat) == ["One", "Hi!", "Shorter", "Yes"]
    chat.reload()
    expect(prompt(chat)).to_have_value("Three")
    assert said(chat)[-1] == "Yes" and not chat.locator(".versions:visible").count()


def test_sending_twice_sends_once(chat, held):
    held.orders.write_text("hold")
    prompt(chat).fill("One")
    button(chat, "Send").dblclick()  # whose second click lands on Stop
    prompt(chat).press("Enter")
    held.orders.write_text("run")
    assert last_answer(chat).locator(".content").inner_text() == "Hi"
    prompt(chat).fill("Two")
    chat.evaluate("composer.requestSubmit(); composer.requestSubmit()")
    last_answer(chat)
    assert said(chat) == ["One", "Hi", "Two", "Hi"]
    chat.get_by_text("New chat").click()
    chat.locator("#examples button").first.evaluate("b => { b.click(); b.click() }")
    last_answer(chat)
    assert len(said(chat)) == 2 and len(chat.bodies) == 3


def test_leaving_during_an_answer(chat, held, expect):
    begin_endless(chat, held, "One")
    prompt(chat).fill("a draft")
    chat.reload()
    shown = last_answer(chat).inner_text()  # the page may see its connection end before it goes
    assert "unfinished" in shown or "before the answer was complete" in shown
    assert said(chat) == ["One", "m"]
    assert prompt(chat).input_value() == "a draft"
    held.wait_until_idle()

    chat.get_by_text("New chat").click()
    begin_endless(chat, held, "Two")
    chat.get_by_text("New chat").click()
    assert meter(chat) == "0 / 2,048 tokens" and prompt(chat).input_value() == ""
    prompt(chat).fill("Three, unsent")
    titles(chat).get_by_text("Two").click()
    button(chat, "Stop").click()  # it went on meanwhile
    prompt(chat).fill("typed at the last moment")
    other = chat.context.new_page()
    chat.close()

    open_chat(other, held)
    expect(titles(other)).to_have_text(["Three, unsent", "Two", "One"])
    titles(other).get_by_text("Two").click()
    expect(prompt(other)).to_have_value("typed at the last moment")
    assert said(other) == ["Two", "m"]


def test_two_tabs(chat, held, expect):
    ask(chat, "One", "A")
    other = open_chat(chat.context.new_page(), held, chat.url)
    prompt(chat).fill("mine")
    prompt(other).fill("theirs")
    expect(other.locator("#drafts")).to_contain_text("mine")
    button(other, "Rename").click()
    other.keyboard.type("Shared\n")

    # Each sends before it has heard of the other's message.
    held.orders.write_text("hold")
    other.evaluate("""() => { const channel = new BroadcastChannel("go");
        channel.onmessage = () => composer.requestSubmit(); window.kept = channel }""")
    chat.evaluate("new BroadcastChannel('go').postMessage(1); composer.requestSubmit()")
    held.orders.write_text("run")
    for tab, own in ((chat, "mine"), (other, "theirs")):
        expect(tab.locator(".message > .content").last).to_have_text("A" if tab is chat else "Hi")
        expect(tab.locator(".user .content").last).to_have_text(own)
        expect(titles(tab)).to_have_text(["Shared"])
    chat.reload()
    with chat.expect_download() as download:
        button(chat, "Export all").click()
    (kept,) = json.loads(download.value.path().read_text())["conversations"]
    assert {m["content"] for m in kept["messages"]} == {"One", "A", "mine", "theirs", "Hi"}

    prompt(other).fill("still typing")
    chat.on("dialog", lambda dialog: dialog.accept())
    button(chat, "Delete").click()
    expect(other.locator(".message")).to_have_count(0)
    assert prompt(other).input_value() == "still typing"
    expect(titles(chat)).to_have_text(["still typing"])


def upload(page, selector, name, data, kind=""):
    page.locator(selector).set_input_files({"name": name, "mimeType": kind, "buffer": data})


def test_search_export_and_import(chat, expect):
    upload(chat, "#files", "notes.txt", b"remember")
    ask(chat, "Weather", "Rain in Zürich")
    chat.get_by_text("New chat").click()
    ask(chat, "Food", "Soup")
    for query, found in (("zurich RAIN", ["Weather"]), ("nothing", []), ("", ["Food", "Weather"])):
        chat.get_by_label("Search chats").fill(query)
        expect(titles(chat)).to_have_text(found)
    with chat.expect_download() as download:
        button(chat, "Export all").click()
    archive = json.loads(saved := download.value.path().read_bytes())
    assert (archive["format"], archive["version"]) == ("forwardpass.chats", 1)

    chat.on("dialog", lambda dialog: dialog.accept())
    titles(chat).get_by_text("Weather").click()
    expect(chat.locator(".user .content")).to_have_text("Weather")
    button(chat.locator("#chats li", has_text="Weather"), "Delete").click()
    expect(titles(chat)).to_have_text(["Food"])

    circle = json.loads(saved)
    first, second = circle["conversations"][0]["messages"]
    first["parent"] = second["id"]
    remote = json.loads(saved)
    remote["conversations"][0]["files"] = [{"id": "a", "name": "a", "url": "https://app.example"}]
    for data, problem in (
        (saved[:-9], "not a whole file of chats"),
        (json.dumps(archive | {"version": 2}).encode(), "Upgrade forwardpass"),
        (json.dumps(circle).encode(), "older than the one"),
        (json.dumps(remote).encode(), "in place of a picture's data"),
    ):
        upload(chat, "#archive", "chats.json", data)
        expect(chat.get_by_role("alert")).to_contain_text(problem)
    assert titles(chat).count() == 1

    upload(chat, "#archive", "chats.json", b"\xef\xbb\xbf" + saved)
    expect(chat.locator("#chats [role=status]")).to_have_text("Imported 2 chats.")
    chat.reload()
    expect(titles(chat)).to_have_text(["Food", "Weather"])
    with chat.expect_download() as download:
        button(chat, "Export all").click()
    again = json.loads(download.value.path().read_text())["conversations"]
    by_id = {conversation["id"]: conversation for conversation in archive["conversations"]}
    assert {conversation["id"]: conversation for conversation in again} == by_id


def archive_of(id, files=()):
    message = {"id": "a", "parent": None, "role": "user", "content": "Zürich\nCafé", "files": []}
    about = {"id": id, "title": f"Grüße {id}", "updated": 1, "leaf": "a"}
    conversation = about | {"messages": [message], "drafts": [], "files": [*files]}
    return {"format": "forwardpass.chats", "version": 1, "conversations": [conversation]}


def test_import_of_a_file_that_was_saved_again(chat, expect):
    def text_of(id, **changes):
        text = json.dumps(archive_of(id) | changes, indent=2, sort_keys=True, ensure_ascii=False)
        return f"{text}\n\n".replace("\n", "\r\n")

    for data, problem in (
        (text_of("x").encode("cp1252"), "not in UTF-8"),
        (b"", "is empty"),
        (json.dumps(archive_of("x")).encode("utf-16-le"), "not in UTF-8"),
        (text_of("x", version="1").encode(), '"1" stands in place of version 1'),
        (text_of("x").encode("utf-32"), "not in UTF-8"),
        (text_of("x").replace('"version": 1', '"version": 1,').encode(), "in JSON at position"),
        (b"[]", "not a file of this page's chats"),
    ):
        upload(chat, "#archive", "chats.json", data)
        expect(chat.get_by_role("alert")).to_contain_text(problem)
    assert titles(chat).count() == 0

    encodings = ["utf-8", "utf-16-le", "utf-16-be"]
    for count, name in enumerate(encodings, 1):
        upload(chat, "#archive", "chats.json", f"\ufeff{text_of(name)}".encode(name))
        expect(titles(chat)).to_have_count(count)
    with chat.expect_download() as download:
        button(chat, "Export all").click()
    exported = json.loads(download.value.path().read_bytes())["conversations"]
    assert exported == [archive_of(name)["conversations"][0] for name in encodings]


def test_an_import_whose_attachment_does_not_fit(chat, expect):
    chat.evaluate("""() => { const put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = function (record) {
            const request = put.call(this, record);
            if (record.kind === "file") request.onsuccess = () => this.transaction.abort();
        } }""")
    archive = archive_of("x", [{"id": "f", "name": "f.txt", "text": "large"}])
    upload(chat, "#archive", "chats.json", json.dumps(archive).encode())
    expect(chat.get_by_role("alert")).to_contain_text("does not fit in this browser's storage")


def test_a_full_disk_and_the_last_releases_tab(chat, expect):
    turns = [{"role": "user", "content": "Old"}]
    turns.append({"role": "assistant", "content": "Kept", "reasoning": "", "settings": {}})
    chat.evaluate("turns => sessionStorage.setItem('turns', JSON.stringify(turns))", turns)
    chat.goto(chat.url.split("#")[0])
    expect(chat.locator(".message > .content")).to_have_text(["Old", "Kept"])

    ready(chat)
    chat.evaluate("""() => { IDBObjectStore.prototype.put = () => {
        throw new DOMException("", "QuotaExceededError") } }""")
    ask(chat, "More", "Hi")
    expect(chat.get_by_role("alert")).to_contain_text("can't store the chats")
    with chat.expect_download() as download:
        button(chat, "Export").click()
    assert len(json.loads(download.value.path().read_text())["conversations"][0]["messages"]) == 4


HAND_OVER = """([type, name, kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(bytes)], name, { type: kind }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = type === "paste" ? new ClipboardEvent(type, options) : new DragEvent(type, options);
  document.querySelector("#prompt").dispatchEvent(event);
}"""


def test_attachments_by_button_paste_and_drop(chat, expect):
    with chat.expect_file_chooser() as chooser:
        button(chat, "Attach pictures or text files").click()
    chooser.value.set_files({"name": "a.py", "mimeType": "", "buffer": b"x = '```'\r\n"})
    chat.evaluate(HAND_OVER, ["drop", "b.csv", "text/csv", list("é;1".encode("utf-16"))])
    Image.new("RGB", (8, 6), "red").save(picture := io.BytesIO(), "PNG")
    chat.evaluate(HAND_OVER, ["paste", "c.png", "image/png", list(picture.getvalue())])
    expect(chat.locator("#attached li")).to_have_count(3)
    for name, data, problem in (
        ("d.pdf", b"%PDF-1.7", "neither a picture nor plain text"),
        ("e.txt", "café au lait".encode("cp1252"), "not in UTF-8"),
        ("f.log", b"x" * 2_000_001, "over 2 MB"),
    ):
        upload(chat, "#files", name, data)
        expect(chat.get_by_role("alert")).to_contain_text(f"{name} is {problem}")

    chat.reload()
    ready(chat)
    expect(chat.locator("#attached img")).to_have_js_property("naturalWidth", 8)
    send(chat, "Look")
    expect(chat.get_by_role("alert")).to_contain_text("picture")  # this model has no tower
    text = "a.py:\n````\nx = '```'\n````\n\nb.csv:\n```\né;1\n```\n\nLook"
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    assert chat.bodies[-1]["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": text},
    ]
    button(chat, "Remove c.png").click()
    ask(chat, "Look", "Hi")
    assert chat.bodies[-1]["messages"][0]["content"] == text
    chat.locator(".user").get_by_text("b.csv").click()
    expect(chat.locator(".user pre")).to_have_text("é;1")


def test_a_picture_is_seen_and_attention_is_drawn_over_it(page, expect):
    image = pictures.picture(96, 64)
    with serve(pictures.zoo("qwen35", "model.gguf"), "--context=1024") as server:
        open_chat(page, server).extra = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
        upload(page, "#files", "a.png", pictures.saved(image), "image/png")
        send(page, "What?")
        last_answer(page).get_by_text("Look inside").click()
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 96)
        page.locator(".coloured .token").first.click()
        expect(page.locator(".seen img")).to_have_js_property("naturalWidth", 96)
    with pictures.load("qwen35", "model.gguf") as llm:
        trace = llm.trace(pictures.asking(image, "What?"), taps="*.weights", positions=-1)
    (part,), tap = trace.pictures, next(iter(trace))
    weights = trace[tap][0, 1, part["start"] :][: part["grid"][0] * part["grid"][1]]

    def check(within):
        within.get_by_title(f"layer {tap.split('.')[1]}, head 1:").first.click()
        shares = within.locator(".patch").evaluate_all(
            "all => all.map(patch => +patch.style.getPropertyValue('--share'))"
        )
        assert shares == pytest.approx(weights / weights.max(), abs=0.01)
        patch, whole = within.locator(".patch").last, within.locator(".seen img")
        for box in (patch.bounding_box(), whole.bounding_box()):  # they share a corner
            corners.append((box["x"] + box["width"], box["y"] + box["height"]))
        assert corners[-1] == pytest.approx(corners[-2], abs=1)

    corners = []
    check(page)
    notebook = page.context.new_page()
    notebook.set_content(trace._repr_html_())
    check(notebook.frame_locator("iframe"))


def test_text_never_becomes_markup(chat):
    requests = []
    chat.on("request", lambda request: requests.append(request.url))
    assert "<script>window.hit=1</script>" in ask(chat, HOSTILE, HOSTILE).inner_text()
    assert chat.locator(".user .content").text_content() == HOSTILE
    assert chat.locator(":is(#log, #chats) :is(img, script, svg, b)").count() == 0
    assert [a.get_attribute("href") for a in chat.locator("#log a").all()] == [
        "https://app.example/b.png"
    ]
    assert chat.evaluate("window.hit") is None and all("127.0.0.1" in url for url in requests)
    with pytest.raises(Exception, match="TrustedHTML"):
        chat.evaluate("document.body.innerHTML = '<b>'")


def test_copying_gives_what_the_model_wrote(chat):
    written = "Edit __init__ in C:\\Users\\_me\\.ssh\n\n- **now**"
    answer = ask(chat, "How?", written)
    assert answer.locator("p").first.inner_text() == written.split("\n")[0]
    button(answer, "Copy").click()
    assert chat.evaluate("navigator.clipboard.readText()") == written
    for part, copied in ((answer.locator(".content"), written), (answer.locator("p").first, None)):
        chat.evaluate("navigator.clipboard.writeText('')")
        part.select_text()
        chat.keyboard.press("Control+c")
        assert chat.evaluate("navigator.clipboard.readText()") == (copied or written.split("\n")[0])


def test_looking_inside_and_picking_another_token(chat, expect):
    ask(chat, "<img src=x>", "<b>é👍🏽中!").get_by_text("Look inside").click()
    tokens = chat.locator(".coloured .token")
    assert chat.locator(".coloured").text_content().startswith("<b>é👍🏽中!")
    assert chat.locator(".coloured .character").all_text_contents() == ["é", "👍🏽", "中"]
    assert chat.locator(".coloured .character").last.locator(".token").count() == 3
    tokens.nth(14).click()
    expect(chat.locator(".reading")).to_contain_text("part of 中")
    tokens.nth(15).click()
    expect(chat.locator(".taken .chip")).to_have_text("…中")
    assert "é👍🏽中!" in chat.locator("#inside nav .tokens").text_content()

    tokens.nth(2).click()
    options = chat.locator(".alternatives button")
    expect(chat.locator(".alternatives .taken .chip")).to_have_text(">")
    assert chat.locator(".taken .meter").inner_text() == tokens.nth(2).get_attribute("title")
    assert chat.locator("#inside .panel").count() == 6
    assert chat.locator(".funnel em").inner_text().strip() == "drawn"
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
    assert tokens.nth(2).get_attribute("title").endswith("picked by you")
    assert chat.locator(".coloured .picked").count() == 1
    tokens.nth(2).click()
    assert chat.locator(".alternatives .taken").inner_text().split() == picked
    assert chat.locator(".funnel em").inner_text().strip() == "picked"
    last_answer(chat).get_by_text("Show as text").click()
    assert chat.locator(".assistant .content").inner_text().startswith("<b")
    button(chat, "Earlier version").click()
    assert said(chat)[-1] == "<b>é👍🏽中!"


def tab_to(page, selector, key="Tab"):
    """The number of presses that it took."""
    for presses in range(1, 25):
        page.keyboard.press(key)
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return presses
    raise AssertionError(f"{key} never reached {selector}")


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "dark phone"])
def test_by_keyboard_alone(browser, held, expect, device):
    held.orders.write_text("run")
    with new_page(browser, **device) as page:
        keys = open_chat(page, held).keyboard
        page.extra = saying("Twenty or so tokens")
        keys.type("Hello\n")
        last_answer(page)
        tab_to(page, ".look", "Shift+Tab")
        keys.press("Enter")
        assert tab_to(page, ".coloured .token", "Shift+Tab") == 1
        for key in ("End", "Home", "ArrowRight", "ArrowRight", "ArrowLeft"):
            keys.press(key)
        assert focused(page).inner_text() == "w" and tab_to(page, ".look") == 1
        keys.press("Shift+Tab")
        keys.press("Enter")
        expect(page.locator(".taken .chip")).to_have_text("w")
        assert not overflowing(page)

        assert tab_to(page, "nav .token") <= 2
        keys.press("ArrowRight")
        keys.press("Space")
        expect(page.locator(".reading .chip").first).to_have_text("w")
        assert tab_to(page, ".grid .cell") == 3  # past the alternatives and the context
        keys.press("Home")
        keys.press("ArrowDown")
        keys.press("Enter")
        assert "layer 0, head 1" in page.locator(".attention h4").first.inner_text()
        assert tab_to(page, "[type=range]") == 3
        keys.press("Escape")
        assert focused(page).inner_text() == "w" and page.locator("#inside").is_hidden()

        for opener, panel in (("#show-settings", "#settings"), ("#show-chats", "#chats")):
            tab_to(page, opener, "Shift+Tab")
            if page.locator(panel).is_visible():
                keys.press("Enter")
            keys.press("Enter")
            tab_to(page, f"{panel} input")
            assert not overflowing(page)
            keys.press("Escape")
            assert focused(page).get_attribute("id") in (opener[1:], "prompt")
        assert prompt(page).is_visible()

        darkness = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 64"
        assert page.evaluate(darkness) == bool(device)
        page.get_by_label("Switch between light and dark").press("Enter")
        assert page.evaluate(darkness) != bool(device)


def test_a_long_chat_draws_only_the_answer_that_streams(chat, held, expect):
    chat.evaluate("""async () => {
      const { Conversation } = await import("./page/history/conversation.js");
      const { newAnswer } = await import("./page/answer.js");
      const chat = new Conversation();
      for (let i = 0; i < 200; i++) {
        const own = i % 2 ? { ...newAnswer({ model: "m" }), end: "stop" } : { role: "user" };
        chat.add({ ...own, content: `**${i}**`, parent: chat.leaf });
      }
      location.hash = chat.id;
    }""")
    expect(chat.locator(".message")).to_have_count(200)
    chat.evaluate("""() => {
      const old = [...document.querySelectorAll(".message")];
      const all = { subtree: true, childList: true, characterData: true };
      const observer = new MutationObserver((changes) => (window.touched += changes.length));
      window.touched = 0;
      for (const message of old) observer.observe(message, all);
    }""")
    chat.extra = ENDLESS | {"max_tokens": 200, "messages": [{"role": "user", "content": "Go"}]}
    send(chat, "Go")
    expect(last_answer(chat).locator(".stats")).to_contain_text("200 tokens")
    expect(last_answer(chat).locator(".stats")).to_be_in_viewport()
    assert chat.evaluate("window.touched") == 0 and len(chat.bodies[0]["messages"]) == 201


def test_the_key_and_the_choice_of_model(page, server, expect):
    page.goto(server.url)
    for title, key in (("needs its API key", "wrong"), ("not the server's", server.key)):
        page.get_by_text(title).wait_for()
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    menu = page.get_by_label("Model", exact=True)
    expect(menu).to_have_value("tiny-llama")
    open_chat(page, server)
    ask(page, "One", "A")
    menu.select_option("poet")
    ask(page, "Two", "B")
    names = [stats.split(" · ")[0] for stats in page.locator(".stats").all_inner_texts()]
    assert names == [body["model"] for body in page.bodies] == ["tiny-llama", "poet"]
    page.reload()
    expect(menu).to_have_value("poet")


MARKDOWN = {
    "# A *b*\ntext": "<h1>A <em>b</em></h1><p>text</p>",
    "**a *b* c** __two words__": "<strong>a <em>b</em> c</strong> <strong>two words</strong>",
    "`*a*` ~~b~~": "<p><code>*a*</code> <s>b</s></p>",
    r"\*a\*, **open": "<p>*a*, **open</p>",
    r"**C:\Users\me** is home": r"<p><strong>C:\Users\me</strong> is home</p>",
    "- a\n  - b\n- c": "<ul><li>a<ul><li>b</li></ul></li><li>c</li></ul>",
    "3. a\n4. b\n\nend": '<ol start="3"><li>a</li><li>b</li></ol><p>end</p>',
    "> a\n> > b\n\n---": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "a|b\n-|-:\n1|2": '<tbody><tr><td>1</td><td class="right">2</td></tr></tbody>',
    "```py\nif # b": '<span class="keyword">if</span> <span class="comment"># b</span></code>',
    "1. a\n   ````\n   ```\n\n     b\n   ````": "<code>```\n\n  b</code></pre></figure></li></ol>",
    "See https://app.example/a_b_c.": ">https://app.example/a_b_c</a>.</p>",
    "> " * 500 + "deep": "&gt; deep</p>",
}
VERBATIM = [
    "snake_case_name, 2 * 3 * 4, 2*3*4, a**2+b**2",
    "__init__, __main__.py and x.__len__()",
    r"C:\_a\.b\*.txt, \\server\share\_x, ..\..\src\(old), %APPDATA%\.x, D:\ and a\b",
    r"\(x_1\) and \[y\]",
    "main.py, <br> and [1]: https://app.example",
    "[1]: a",
]

RENDER = """async (text) => {
  const { renderMarkdown } = await import("./page/markdown/render.js");
  const [whole, streamed] = [document.createElement("div"), document.createElement("div")];
  renderMarkdown(whole, text);
  for (let end = Math.max(0, text.length - 99); end <= text.length; end++) {
    renderMarkdown(streamed, text.slice(0, end));
  }
  return [whole.innerHTML, streamed.innerHTML, whole.textContent];
}"""

REGROUP = """async (tokens) => {
  const { spell, tokenStrip } = await import("./page/tokens.js");
  const strip = tokenStrip({ show: (text) => text });
  tokens.forEach((_, last) => strip.update(tokens.slice(0, last + 1).map(spell)));
  return [[...strip.element.children].map((run) => run.textContent), strip.marks.length];
}"""


def test_markdown_and_characters_whole_and_piece_by_piece(chat):
    for text, expected in MARKDOWN.items():
        whole, streamed, _ = chat.evaluate(RENDER, text)
        assert expected in whole and streamed == whole
    for text in VERBATIM:
        assert chat.evaluate(RENDER, text)[2] == text

    random = Random(0)
    letters = ["a", " ", "\\", "é", "e\u0301", "中", "👍🏽", "🇨🇭", "👩\u200d🔬"]
    for _ in range(20):
        chosen = random.choices(letters, k=12)
        data = "".join(chosen).encode()
        cuts = [0, *sorted(random.sample(range(1, len(data)), len(data) // 2)), len(data)]
        runs, count = chat.evaluate(REGROUP, [list(data[a:b]) for a, b in pairwise(cuts)])
        assert "".join(runs) == "".join(chosen) and count == len(cuts) - 1
        assert set(accumulate(map(len, runs))) <= set(accumulate(map(len, chosen)))
    assert chat.evaluate(REGROUP, [[0xE4], [65], [0x80]]) == [["\\xe4", "A", "\\x80"], 3]
