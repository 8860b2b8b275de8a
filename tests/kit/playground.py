"""What a user does in the playground, and stand-ins for replies that a tiny model will not give."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect

from eyrie.deploy.media.urls import from_data_url

CHAT = "**/v1/chat/completions"
_HOLD = """() => {
    const fetchOnward = window.fetch;
    window.heldStream = new Promise((resolve) => {
        window.fetch = async (path, options) => {
            if (!path.endsWith("completions")) return fetchOnward(path, options);
            window.fetch = fetchOnward;
            const start = (stream) => {
                options.signal.onabort = () => stream.error(options.signal.reason);
                resolve(stream);
            };
            return new Response(new ReadableStream({start}));
        };
    });
}"""
_WRITE = "async (event) => (await heldStream).enqueue(new TextEncoder().encode(event))"
_STORED_IMAGES = """async () => {
    const result = (asked) => new Promise((done) => asked.onsuccess = () => done(asked.result));
    if (!(await indexedDB.databases()).length) return [];
    const database = await result(indexedDB.open("eyrie"));
    return result(database.transaction("images").objectStore("images").getAll())
        .then((records) => records.map(({bytes}) => [...new Uint8Array(bytes)]));
}"""

_PICKED = TemporaryDirectory()  # the browser reads a picked file later


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).click()


def configure(page, label, value):
    press(page, "Settings")
    page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")


def pick(page, name, data):
    """From a file, since Playwright takes many seconds to hand over a large buffer."""
    file = Path(_PICKED.name, name)
    file.write_bytes(data)
    with page.expect_file_chooser() as chooser:
        press(page, "Add files")
    chooser.value.set_files(file)


def message_box(page):
    return page.get_by_role("textbox", name="Message")


def send(page, text):
    """Returns the request's body."""
    message_box(page).fill(text)
    with page.expect_request(CHAT) as sent:
        message_box(page).press("Enter")
    return sent.value.post_data_json


def finished_answer(page):
    expect(button(page, "Stop")).to_be_hidden()
    return page.locator(".answer").last


def images_in(message):
    parts = [part for part in message["content"] if part["type"] == "image_url"]
    return [from_data_url(part["image_url"]["url"]) for part in parts]


def stored_images(page):
    return list(map(bytes, page.evaluate(_STORED_IMAGES)))


def count_stored_images(page):
    return len(stored_images(page))


def script_answer(page, *pieces):
    """A piece is a delta and its tokens' texts."""
    body = "".join(_event(delta, texts) for delta, texts in pieces) + "data: [DONE]\n\n"
    page.route(CHAT, lambda route: route.fulfill(body=body))


def script_refusal(page, status, **error):
    page.route(CHAT, lambda route: route.fulfill(status=status, json={"error": error}))


def exchange(page, question, answer):
    """Returns the request's body."""
    script_answer(page, ({"content": answer}, [answer]))
    body = send(page, question)
    expect(finished_answer(page)).to_contain_text(answer)
    page.unroute(CHAT)
    return body


def hold_answer(page):
    """The next answer never ends, and holds only what `extend_answer` adds."""
    page.evaluate(_HOLD)


def ask_and_hold(page, question):
    hold_answer(page)
    message_box(page).fill(question)
    message_box(page).press("Enter")


def extend_answer(page, text):
    """Returns its token, once the page has been drawn with it."""
    page.evaluate(_WRITE, _event({"content": text}, [text]))
    token = page.locator(".answer .token").last
    expect(token).to_have_text(text)
    wait_for_frames(page)
    return token


def wait_for_frames(page):
    """One for layout, and one for the scroll events that it causes."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def _event(delta, texts):
    tokens = [{"text": text, "drafted": False} for text in texts]
    return f"data: {json.dumps({'choices': [{'delta': delta, 'tokens': tokens}]})}\n\n"
