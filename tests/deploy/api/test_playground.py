"""The playground in headless Chromium, on the real routes and a tiny model, without Ray."""

import asyncio
import concurrent.futures
import re
import socket
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import uvicorn
from anyio.from_thread import start_blocking_portal
from PIL import Image
from playwright.sync_api import Error, expect
from starlette.routing import Mount, Router

from eyrie.actors.local import LocalPipeline
from eyrie.actors.ray import handle
from eyrie.actors.ray.worker import Stopwatch
from eyrie.cluster.errors import EyrieError
from eyrie.cluster.learning import LearnerStatus, Promotion
from eyrie.cluster.scheduler.stats import Period
from eyrie.cluster.settings import Settings
from eyrie.cluster.topology import FIRST_STAGE, Link, WorkerStats
from eyrie.deploy.api.routes import build_routes
from eyrie.deploy.engine.inputs import InputProcessor
from eyrie.deploy.engine.status import ReplicaStatus
from tests.kit.browser import CHROMIUM, DESKTOP, PHONE, drop, figures, headless_browser, paste
from tests.kit.images import noise
from tests.kit.pdfs import pdf_of, text_page
from tests.kit.playground import (
    CHAT,
    ask_and_hold,
    button,
    configure,
    count_stored_images,
    exchange,
    extend_answer,
    finished_answer,
    hold_answer,
    images_in,
    message_box,
    pick,
    press,
    script_answer,
    script_refusal,
    send,
    stored_images,
    wait_for_frames,
)
from tests.kit.rig import Rig, Scripted, make_plan, running_engine
from tests.kit.server import wait_until
from tests.kit.tiny import TALL, WIDE, image, to_file

KEY = "clé"
PLAINLY = {"stream": False, "stream_options": None}
MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'


class Unhurried(LocalPipeline):
    """An answer without a token limit lasts for seconds."""

    def run(self, command):
        time.sleep(0.01)
        return super().run(command)


@asynccontextmanager
async def serving(model, drafter):
    """Under two route prefixes, of which one has a key. Its `peers` are other replicas."""
    named = Settings(served_model_name="tiny", image_links="off")
    inputs = InputProcessor(named, make_plan(model)[0])
    running = running_engine(model, drafter, [4], input_processor=inputs, runner=Unhurried)
    async with running as engine:
        peers = []

        def mount(prefix, **more):
            settings = Settings(**named.model_dump(exclude_unset=True), **more)
            app = build_routes(engine, settings, "a", lambda: asyncio.sleep(0, peers))
            return Mount(prefix, app)

        both = Router([mount("/open"), mount("/locked", api_key=KEY)])
        server = uvicorn.Server(uvicorn.Config(both, log_config=None, ws="none"))
        listener = socket.create_server(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        listening = asyncio.create_task(server.serve([listener]))
        yield SimpleNamespace(origin=origin, engine=engine, peers=peers)
        server.should_exit = True
        await listening


@pytest.fixture(scope="module")
def portal():
    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture(scope="module")
def site(portal, vision_model):
    if not CHROMIUM:
        pytest.skip("there is no chromium on PATH; install it, or name a browser in CHROMIUM")
    plain = Rig(vision_model)
    request = plain.add(WIDE, TALL, "What?")
    plain.run()
    drafter = Scripted(request.token_ids, wrong_at=2)
    with portal.wrap_async_context_manager(serving(vision_model, drafter)) as site:
        yield site


@pytest.fixture(scope="module")
def browser(site):
    with headless_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    """No test may leave the origin, break the content policy, or throw in a script."""
    urls, faults = [], []
    with browser.new_context(viewport=DESKTOP) as context:
        page = context.new_page()
        context.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        expect.set_options(timeout=20_000)
        page.goto(f"{site.origin}/open")
        yield page
    site.peers.clear()
    assert faults == []
    assert [url for url in urls if not url.startswith(f"{site.origin}/")] == []


def test_a_chat_about_a_dropped_and_a_pasted_image(page, site):
    configure(page, "Max tokens", "12")
    drop(page, "wide.png", WIDE)
    drop(page, "unwanted.png", image(9))
    paste(page, "tall.png", TALL)
    press(page, "Remove unwanted.png")
    first = send(page, "What?")
    assert images_in(first["messages"][0]) == [WIDE, TALL]

    answer = finished_answer(page)
    reply = page.request.post(
        f"{site.origin}/open/v1/chat/completions", data=first | PLAINLY
    ).json()
    content, usage = reply["choices"][0]["message"]["content"], reply["usage"]
    drafted = [token["drafted"] for token in reply["choices"][0]["tokens"]]
    assert answer.locator("> .prose").text_content() == content.lstrip()
    tints = answer.locator(".token").evaluate_all("all => all.map(t => t.matches('.drafted'))")
    assert tints == drafted == [False, *[True, True, False] * 3, True, False]
    expect(answer.locator(".drafted").first).to_have_css("border-bottom-style", "solid")
    drafts, shown = usage["completion_tokens_details"], figures(answer)
    accepted, rejected = drafts["accepted_prediction_tokens"], drafts["rejected_prediction_tokens"]
    assert shown["Drafts accepted"] == f"{sum(tints)} of {accepted + rejected}"
    assert shown["Acceptance length"] == "2.75"
    assert re.fullmatch(r"\d+\.\d\d s", shown["First token"])

    second = send(page, "Why?")
    assert second["messages"][:2] == [*first["messages"], {"role": "assistant", "content": content}]
    cached, _ = figures(finished_answer(page))["Prompt cached"].split(" of ")
    assert int(cached) > usage["prompt_tokens"] - 4  # in whole pages
    expect(page.locator(".coordinator")).to_contain_text("Image cache hits4 of 6")

    press(page, "New chat")
    configure(page, "System text", "Be brief.")
    assert [message["role"] for message in send(page, "Hi")["messages"]] == ["system", "user"]
    expect(page.get_by_role("article")).to_have_count(1)


def test_a_pdf_and_a_clip_are_sent_as_what_they_are_and_named_in_plain_text(page):
    name = "<img src=x>.pdf"
    pick(page, name, pdf_of(text_page("One"), text_page("Two")))
    expect(page.locator(".nameplate")).to_have_text(name)
    assert send(page, "")["messages"][0]["content"][0]["type"] == "file"
    expect(finished_answer(page)).to_be_visible()

    pick(page, "long.pdf", pdf_of(*[text_page("One")] * 63))
    send(page, "")
    refusal = "long.pdf cannot be used: it is a PDF of 63 pages, each an image, but the request has"
    expect(page.get_by_role("alert")).to_contain_text(f"{refusal} room for 62; send fewer pages")

    press(page, "Remove long.pdf")
    pick(page, "clip.webm", b"clip")
    (clip, _) = exchange(page, "What happens?", "Nothing")["messages"][-1]["content"]
    assert (clip["type"], clip["video_url"]["url"]) == (
        "video_url",
        "data:video/webm;base64,Y2xpcA==",
    )


def test_a_picked_image_is_sent_even_if_the_browser_cannot_show_it(page):
    tiff = to_file(Image.new("RGB", (20, 20), "teal"), "TIFF")
    configure(page, "Max tokens", "2")
    pick(page, "scan.tif", tiff)
    expect(page.get_by_role("list", name="Files to send")).to_contain_text("scan.tif")
    assert images_in(send(page, "")["messages"][0]) == [tiff]
    expect(finished_answer(page)).to_contain_text("Cut off at Max tokens")


@pytest.mark.parametrize("name", ["Stop", "New chat"])
def test_stopping_aborts_the_request(page, site, name):
    scheduler = site.engine.coordinator.scheduler
    wait_until(lambda: not scheduler.running)
    send(page, "Go on")
    expect(page.locator(".answer .token").first).to_be_attached()
    (request,) = scheduler.running
    press(page, name)
    wait_until(lambda: not scheduler.running)
    assert len(request.token_ids) - request.num_prompt_tokens < request.max_tokens
    expect(page.locator(".answer .note")).to_have_text(["Stopped."] if name == "Stop" else [])
    expect(page.get_by_role("alert")).to_be_empty()
    expect(message_box(page)).to_be_empty()


def test_a_refused_question_returns_to_the_composer(page):
    drop(page, "notes.txt", b"This is no image.")
    send(page, "What is this?")
    expect(page.get_by_role("alert")).to_contain_text("No answer: notes.txt cannot be used")
    expect(message_box(page)).to_have_value("What is this?")
    expect(page.get_by_role("article")).to_have_count(0)

    press(page, "Remove notes.txt")
    page.route(CHAT, lambda route: route.abort())
    press(page, "Send")
    expect(page.get_by_role("alert")).to_have_text("No answer: the server does not answer.")
    expect(message_box(page)).to_have_value("What is this?")


def test_an_answer_that_breaks_off_stays_and_says_why(page, site, portal):
    coordinator, client = site.engine.coordinator, site.engine._client
    send(page, "Go on")
    expect(page.locator(".answer .token").first).to_be_attached()
    portal.call(client.abort, coordinator.scheduler.running[-1].id, EyrieError(MARKUP))
    expect(page.get_by_role("alert")).to_have_text(f"The answer broke off: {MARKUP}.")
    expect(page.get_by_role("article")).to_contain_text(re.compile("Go on.*Broken off", re.DOTALL))


def test_markup_stays_text(page):
    script_answer(page, ({"content": MARKUP}, [MARKUP]))
    drop(page, MARKUP, b"?")
    send(page, MARKUP)
    for place in ".nameplate", ".question .prose", ".answer > .prose":
        expect(page.locator(place)).to_have_text(MARKUP)
    expect(page.locator("main :is(img, b)")).to_have_count(0)
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("markup => { document.body.innerHTML = markup }", MARKUP)


def test_reasoning_is_set_apart_and_not_sent_back(page):
    script_answer(
        page,
        ({"content": ""}, ["<think>"]),
        ({"reasoning_content": "Yes, it"}, ["Yes", ",", " it"]),
        ({"reasoning_content": " is", "content": "Yes"}, [" is", "</think>", "\n\nYes", " "]),
        ({"content": " indeed"}, ["indeed"]),
    )
    send(page, "Is it?")
    shown = finished_answer(page).locator(".prose").all_text_contents()
    assert shown == ["<think>Yes, it is</think>", "Yes indeed"]
    assert send(page, "Sure?")["messages"][1] == {"role": "assistant", "content": "Yes indeed"}


def test_the_key_is_asked_for_and_kept_only_in_the_tab(page, site):
    page.goto(f"{site.origin}/locked/")
    expect(page.get_by_label("This server needs its API key")).to_be_focused()
    send(page, "Hello")
    expect(message_box(page)).to_have_value("Hello")
    for label, key in ("needs its API key", "wrong"), ("was refused", KEY):
        page.get_by_label(label).fill(key)
        press(page, "Use key")
    expect(page.get_by_role("banner")).to_contain_text("tiny")
    press(page, "Send")
    expect(page.locator(".answer .token").first).to_be_attached()

    page.reload()
    expect(page.get_by_role("heading", name="Coordinator")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_the_diagram_shows_each_replica_as_it_is(page, site, portal):
    own = portal.call(ReplicaStatus.of, site.engine, "a")
    stage = own.coordinator.workers[1]
    linked = replace(
        stage, link=Link(FIRST_STAGE, own.coordinator.workers[2].address, "nccl"), device=MARKUP
    )

    class HalfBusy(dict):
        def get(self, address):
            return WorkerStats(time.monotonic() / 2, 0)

    busy = replace(
        own.coordinator,
        workers=[linked, own.coordinator.workers[2]],
        worker_stats=HalfBusy(),
        num_running=3,
        num_waiting=1,
    )
    recovering = replace(own.coordinator, unready_reason="a worker ended")
    site.peers += [
        replace(own, replica="b", coordinator=busy),
        replace(own, replica="c", coordinator=recovering),
    ]
    page.reload()
    expect(page.locator(".replica .state")).to_have_text(["Idle", "Working", "Recovering"])
    whole, bare, _ = page.locator(".replica").all()
    titles = ["Coordinator", "Vision encoder", "Stage 0", "Stage 1", "Drafter"]
    expect(whole.get_by_role("heading")).to_have_text(titles)
    expect(bare.get_by_role("heading")).to_have_text(["Coordinator", "Stage 0", "Stage 1"])
    facts = [f"layers 0\N{EN DASH}3 · {MARKUP}", "layers 4\N{EN DASH}7 · cpu"]
    expect(bare.locator(".facts")).to_have_text(facts)
    expect(bare).to_contain_text("hidden states · nccl")
    assert figures(bare) == {"Running": "3", "Waiting": "1"}
    expect(bare.locator(".share").first).to_have_text(re.compile(r"^[45]\d% busy"))


@pytest.fixture
def show_replicas(page, site, portal):
    """Has the page see only replicas with these histories and learners, and other `changes`."""
    own = portal.call(ReplicaStatus.of, site.engine, "a")

    def show(*replicas, config=own.config, **changes):
        entries = []
        for name, (history, learner) in enumerate(replicas):
            stats = replace(own.coordinator.stats, history=history)
            status = replace(own.coordinator, stats=stats, learner=learner, **changes)
            entries.append(replace(own, replica=name, config=config, coordinator=status).describe())
        page.route("**/cluster", lambda route: route.fulfill(json={"replicas": entries}))
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    expect(page.get_by_role("banner")).to_contain_text("tiny")
    show.own = own
    return show


def test_the_chart_sums_the_replicas_and_marks_each_promotion(page, show_replicas):
    chart, day = page.get_by_role("region", name="Acceptance length"), 86_400
    too_old, first = Promotion(1, 0, 12, 1.0, 1.1), Promotion(2, day + 100, 12, 1.2, 1.5)
    second = Promotion(3, day + 200, 14, 1.6, 1.64)
    show_replicas(
        ([Period(2 * day, 10, 40)], LearnerStatus(1, 2, (too_old, first))),
        (
            [Period(day, 10, 10), Period(2 * day, 30, 60)],
            LearnerStatus(1, 3, (too_old, first, second)),
        ),
    )
    expect(chart.locator(".promotion")).to_have_text(["+25%", "+2.5%"])
    expect(chart.get_by_role("img")).to_have_accessible_name(re.compile("From 1.00 .* to 2.50"))
    expect(chart.locator("polyline")).to_have_attribute("points", "0,1 1,0")
    expect(chart.get_by_title("1.60 to 1.64 tokens per step, on 14 new requests")).to_be_visible()
    promotions = page.get_by_role("list", name="Promotions").get_by_role("listitem")
    expect(promotions).to_contain_text(["+2.5% Drafter 3", "+25% Drafter 2", "+10% Drafter 1"])

    page.set_viewport_size(PHONE)
    press(page, "Cluster")
    crowd = tuple(Promotion(n, 7200 + n, 12, 1.0, 1 + n % 3 / 10) for n in (1, 2, 3))
    history = [Period(30 * n, 10, 10 + 20 * (n % 2)) for n in range(240)]
    show_replicas((history, LearnerStatus(1, 3, crowd, error="long" * 60)))
    expect(chart.locator(".promotion")).to_have_text(["", "+20%", ""])
    expect(chart.get_by_role("img")).to_have_accessible_name(re.compile("From 2.00 .* to 2.00"))
    assert page.locator("#cluster").evaluate("node => node.scrollWidth == node.clientWidth")


def test_the_learner_says_its_state_or_its_fault(page, show_replicas):
    card, eager = page.get_by_role("region", name="Learner"), LearnerStatus(has_work=True)
    for learner, num_running, state in [
        (LearnerStatus(1, 4, num_rejections=2, num_examples=1500), 0, "Resting"),
        (eager, 1, "Waiting"),
        (eager, 0, "Training"),
    ]:
        show_replicas(([], learner), num_running=num_running)
        expect(card.locator(".state")).to_have_text(state)
        assert figures(card)["Requests held"] == f"{learner.num_examples:,}"
    show_replicas(([], eager), ([], LearnerStatus(error=MARKUP)))
    expect(card.get_by_role("status")).to_have_text(MARKUP)
    expect(card.locator(".state")).to_have_text("Fault")


def test_it_speaks_only_of_the_speculation_that_there_is(page, show_replicas):
    own, panel = show_replicas.own, page.get_by_role("complementary")
    workers = [worker for worker in own.coordinator.workers if worker.address.role != "drafter"]
    show_replicas(([Period(0, 10, 12)], None), workers=workers)
    expect(panel).to_contain_text("by copying earlier text")
    assert not re.search("drafter|learner|acceptance", page.inner_text("body"), re.IGNORECASE)
    expect(page.get_by_label("Tint")).to_be_visible()

    off = replace(own.config, num_speculative_tokens=0, prompt_lookup=False)
    show_replicas(*[([Period(0, 9, 9), Period(30, 9, 9)], None)] * 2, config=off, workers=workers)
    expect(page.get_by_label("Tint")).to_be_hidden()
    assert not re.search("draft|guess|acceptance", page.inner_text("body"), re.IGNORECASE)


def test_a_stages_shards_are_drawn_together(page, show_replicas):
    workers = [
        replace(each, address=each.address._replace(shard=shard), num_shards=count)
        for each in show_replicas.own.coordinator.workers
        for count in [2 if each.address.role == "stage" else 1]
        for shard in range(count)
    ]
    show_replicas(([], None), workers=workers)
    last = page.locator(".shards").last
    expect(last.get_by_role("heading")).to_have_text(["Stage 1, shard 0", "Stage 1, shard 1"])
    expect(last).to_contain_text("picks each token")
    assert page.locator("#cluster").evaluate("node => node.scrollWidth == node.clientWidth")


def test_it_polls_slowly_while_idle_and_never_while_hidden(page):
    polls = []

    def set_hidden(is_hidden):
        page.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", {value, configurable: true});
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    def count_polls_in(milliseconds):
        polls.clear()
        page.clock.run_for(milliseconds)
        page.wait_for_timeout(300)
        return len(polls)

    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.reload()
    expect(page.get_by_role("banner")).to_contain_text("tiny")
    page.on("request", polls.append)
    assert count_polls_in(2000) == 0
    set_hidden(True)
    assert count_polls_in(60_000) == 0
    page.route("**/cluster", lambda route: route.fulfill(status=503, body="no replica"))
    set_hidden(False)
    expect(page.get_by_role("complementary")).to_contain_text("starting or recovering")
    page.unroute("**/cluster")
    page.clock.run_for(5000)
    expect(page.get_by_role("complementary")).not_to_contain_text("recovering")


def test_nothing_scrolls_sideways_on_a_phone(page):
    def find_too_wide():
        return page.locator("html, #scroller, #cluster, #composer, #settings").evaluate_all(
            "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id)"
        )

    page.set_viewport_size(PHONE)
    word = "long" * 60
    script_answer(page, ({"content": word}, [word]))
    drop(page, "banner.png", image(5, (400, 2)))
    drop(page, word, b"?")
    assert find_too_wide() == []
    send(page, word)
    expect(finished_answer(page)).to_contain_text(word)
    assert find_too_wide() == []
    press(page, "Cluster")
    press(page, "Settings")
    expect(page.get_by_role("heading", name="Drafter")).to_be_visible()
    assert find_too_wide() == []


@pytest.mark.slow
def test_a_reload_keeps_the_chat_the_draft_and_the_settings(page):
    photo = to_file(Image.fromarray(noise(1200, 1200, 3)), "BMP")  # too much for sessionStorage
    configure(page, "Max tokens", "12")
    drop(page, "wide.png", WIDE)
    drop(page, "tall.png", TALL)
    first = send(page, "What?")
    answer = finished_answer(page).inner_html()
    assert "drafted" in answer
    configure(page, "System text", "Be brief.")
    page.get_by_label("Tint").uncheck()
    pick(page, "photo.bmp", photo)
    message_box(page).fill("And this?")
    wait_until(lambda: count_stored_images(page) == 3)

    page.reload()
    expect(message_box(page)).to_have_value("And this?")
    expect(page.get_by_label("Tint")).not_to_be_checked()
    assert finished_answer(page).inner_html() == answer
    expect(page.get_by_role("img", name="photo.bmp")).to_have_js_property("naturalWidth", 1200)
    press(page, "Remove photo.bmp")
    second = exchange(page, "Why?", "Because")
    assert second["messages"][:2] == [
        {"role": "system", "content": "Be brief."},
        *first["messages"],
    ]
    assert second["max_completion_tokens"] == 12
    wait_until(lambda: count_stored_images(page) == 2)


def test_a_reload_in_mid_answer_loses_nothing(page):
    ask_and_hold(page, "First?")
    message_box(page).fill("Second?")
    page.reload()
    expect(message_box(page)).to_have_value("First?\nSecond?")
    expect(page.get_by_role("article")).to_have_count(0)

    ask_and_hold(page, "First?")
    extend_answer(page, "So far")
    page.reload()
    expect(finished_answer(page)).to_contain_text("So farStopped when the page was left.")
    messages = exchange(page, "Go on", "so good")["messages"]
    assert messages[1] == {"role": "assistant", "content": "So far"}


def test_a_duplicated_tab_and_its_original_keep_their_own_chats(page):
    drop(page, "wide.png", WIDE)
    exchange(page, "Mine?", "Yours")
    wait_until(lambda: count_stored_images(page) == 1)
    with page.expect_popup() as opened:
        page.evaluate("open(location.href)")  # which copies the tab's storage, as Duplicate does
    other = opened.value
    expect(other.get_by_role("article")).to_contain_text("Yours")
    press(other, "New chat")
    exchange(other, "Other?", "Another")
    drop(other, "tall.png", TALL)
    wait_until(lambda: count_stored_images(other) == 2)

    page.reload()
    messages = exchange(page, "Still?", "Yes")["messages"]
    assert (images_in(messages[0]), messages[1]["content"]) == ([WIDE], "Yours")
    other.reload()
    expect(other.locator(".answer > .prose")).to_have_text(["Another"])


def test_a_closed_tab_leaves_only_encrypted_images_and_only_for_a_day(page):
    drop(page, "private.png", WIDE)
    exchange(page, "A private question", "A private answer")
    wait_until(lambda: count_stored_images(page) == 1)
    assert WIDE[:16] not in stored_images(page)[0]
    later = page.context.new_page()
    page.close()

    later.clock.set_fixed_time(time.time() + 25 * 3600)
    later.goto(page.url)
    expect(later.get_by_role("heading", name="Ask about an image")).to_be_visible()
    wait_until(lambda: count_stored_images(later) == 0)
    assert later.context.storage_state()["origins"] == []


def test_erase_all_leaves_nothing_but_the_images_of_other_open_tabs(page, site):
    other = page.context.new_page()
    other.goto(page.url)
    drop(other, "tall.png", TALL)
    page.goto(f"{site.origin}/locked/")
    page.get_by_label("needs its API key").fill(KEY)
    press(page, "Use key")
    configure(page, "System text", "private")
    drop(page, "private.png", WIDE)
    exchange(page, "private", "private")
    wait_until(lambda: count_stored_images(page) == 2)

    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Settings")
    with page.expect_event("load"):
        press(page, "Erase all")
    expect(page.get_by_label("This server needs its API key")).to_be_visible()
    assert "private" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    wait_until(lambda: count_stored_images(page) == 1)
    other.reload()
    assert images_in(exchange(other, "Still?", "Yes")["messages"][0]) == [TALL]


def test_with_site_data_blocked_it_answers_and_warns_of_a_reload(page):
    page.add_init_script(
        """for (const name of ["sessionStorage", "localStorage", "indexedDB"]) {
            Object.defineProperty(window, name, {get() { throw new DOMException("blocked") }});
        }"""
    )
    page.reload()
    drop(page, "wide.png", WIDE)
    assert images_in(exchange(page, "What?", "That")["messages"][0]) == [WIDE]
    expect(
        page.get_by_text("a reload may lose the draft, chat, settings and images")
    ).to_be_visible()


def test_new_chat_can_be_undone_until_the_next_answer(page):
    drop(page, "wide.png", WIDE)
    exchange(page, "What?", "That")
    wait_until(lambda: count_stored_images(page) == 1)
    button(page, "New chat").dblclick()
    expect(page.get_by_role("article")).to_have_count(0)
    page.reload()
    press(page, "Undo")
    messages = exchange(page, "Why?", "Because")["messages"]
    assert (images_in(messages[0]), messages[1]["content"]) == ([WIDE], "That")

    press(page, "New chat")
    assert len(exchange(page, "Hello", "Hi")["messages"]) == 1
    expect(button(page, "Undo")).to_be_hidden()
    wait_until(lambda: count_stored_images(page) == 0)


def test_copy_takes_the_answer_without_its_reasoning(page):
    script_answer(
        page,
        ({"reasoning_content": "Hm"}, ["Hm"]),
        ({"content": f" {MARKUP}\n  and more"}, [f" {MARKUP}", "\n  and more"]),
    )
    send(page, "Well?")
    finished_answer(page).get_by_role("button", name="Copy").click()
    message_box(page).press("ControlOrMeta+v")
    expect(message_box(page)).to_have_value(f"{MARKUP}\n  and more")


def test_each_actor_says_what_it_does(page):
    duties = ["Queues requests", "Turns images", "first layers", "picks each token", "Guesses"]
    expect(page.locator(".actor")).to_contain_text(duties, use_inner_text=True)


def test_typing_always_reaches_the_message_box(page):
    pick(page, "wide.png", WIDE)
    expect(page.get_by_role("img", name="wide.png")).to_be_visible()
    page.keyboard.type(" a b")
    expect(message_box(page)).to_have_value(" a b")

    hold_answer(page)
    press(page, "Send")
    page.keyboard.type(" c")
    page.get_by_role("heading", name="Cluster").click()
    page.keyboard.type("d e")
    expect(message_box(page)).to_have_value(" cd e")
    expect(button(page, "Stop")).to_be_visible()


def test_a_double_click_acts_once(page):
    for name in "a.png", "b.png":
        drop(page, name, WIDE)
        expect(page.get_by_role("img", name=name)).to_be_visible()
    hold_answer(page)
    message_box(page).fill("What?")
    button(page, "Send").dblclick()
    expect(page.get_by_role("article")).to_have_count(1)
    expect(button(page, "Stop")).to_be_visible()

    button(page, "Stop").dblclick()
    expect(message_box(page)).to_have_value("What?")
    expect(page.get_by_role("article")).to_have_count(0)


def test_escape_stops_the_answer_from_anywhere_but_first_closes_settings(page):
    ask_and_hold(page, "Go on")
    press(page, "Settings")
    page.keyboard.press("Escape")
    expect(page.get_by_label("System text")).to_be_hidden()
    extend_answer(page, "Still going")
    page.keyboard.press("Escape")
    expect(page.locator(".answer .note")).to_have_text("Stopped.")


def test_a_bad_file_is_named_and_its_thumbnail_marked(page):
    configure(page, "System text", "Be brief.")
    drop(page, "earlier.png", WIDE)
    exchange(page, "What?", "That")
    drop(page, "good.png", TALL)
    drop(page, "bad.png", b"This is no image.")
    send(page, "And these?")
    expect(page.get_by_role("alert")).to_have_text(
        re.compile(r"^No answer: bad\.png cannot be used: it is not an image.* Remove it to go on")
    )
    marked = page.get_by_role("listitem").filter(has_text="Unusable")
    expect(marked).to_contain_text(["bad.png"])
    expect(marked).to_have_count(1)
    press(page, "Remove bad.png")
    expect(page.get_by_role("alert")).to_be_empty()

    cause = "image 1 cannot be used: it is too thin"
    script_refusal(page, 400, message=cause, code="image_parse_error", param="messages.1.content.0")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("earlier.png cannot be used: it is too thin")
    expect(page.get_by_role("alert")).to_contain_text("Start a New chat")
    expect(marked.get_by_role("img")).to_have_attribute("alt", "earlier.png")


def test_errors_name_the_pages_controls_and_no_flag_or_field(page):
    refusals = [
        (400, {"code": "too_many_images"}, "more images than the server takes"),
        (400, {"param": "max_completion_tokens"}, "Max tokens. Change it in Settings"),
        (400, {}, "could not serve it"),
        (403, {}, "at this address"),
        (408, {}, "upload stalled"),
        (413, {}, "files are too large"),
        (429, {}, "busy"),
        (503, {}, "recovering"),
        (504, {}, "ran out of time"),
    ]
    alert = page.get_by_role("alert")
    send(page, "Far too long. " * 2000)
    expect(alert).to_contain_text(re.compile("too long for the model.*New chat"))
    message_box(page).fill("Hello")
    for status, error, advice in refusals:
        script_refusal(page, status, message="max_tokens is past --max-model-len", **error)
        page.keyboard.press("Enter")
        expect(alert).to_contain_text(advice)
        assert not re.search("--|_", alert.text_content())


def test_the_page_follows_the_answer_until_the_reader_scrolls_up(page):
    ask_and_hold(page, "Go on")
    extend_answer(page, "line\n" * 60)
    drop(page, "wide.png", WIDE)
    expect(extend_answer(page, "after an image\n")).to_be_in_viewport()
    message_box(page).fill("a long draft\n" * 8)
    expect(extend_answer(page, "after a draft\n")).to_be_in_viewport()
    press(page, "Remove wide.png")
    expect(extend_answer(page, "\n" * 9 + "after its removal")).to_be_in_viewport(ratio=0.9)

    scroller = page.get_by_role("region", name="Conversation")
    scroller.evaluate("node => node.scrollTo(0, 100)")
    wait_for_frames(page)
    extend_answer(page, "\nunseen")
    expect(scroller).to_have_js_property("scrollTop", 100)
    scroller.evaluate("node => node.scrollTo(0, node.scrollHeight)")
    wait_for_frames(page)
    expect(extend_answer(page, "\n" * 9 + "seen again")).to_be_in_viewport(ratio=0.9)


def test_on_a_phone_answers_stay_in_view_beside_the_cluster(page):
    page.set_viewport_size(PHONE)
    press(page, "Cluster")
    ask_and_hold(page, "Go on")
    extend_answer(page, "line\n" * 30)
    newest = extend_answer(page, "the newest")
    expect(newest).to_be_visible()
    expect(newest).to_be_in_viewport()
    expect(page.get_by_role("heading", name="Coordinator")).to_be_in_viewport()


def test_work_under_way_counts_as_busy_and_overlaps_count_once():
    clock = Mock(return_value=0)
    stopwatch = Stopwatch(clock)
    with stopwatch:
        clock.return_value = 2
        assert stopwatch.read() == 2
        with stopwatch:
            clock.return_value = 3
    clock.return_value = 10
    assert stopwatch.read() == 3


def test_reading_a_workers_busy_time_brings_one_beat_forward(portal, monkeypatch):
    answer, actor_class = concurrent.futures.Future(), Mock()
    answer.set_result(1.5)
    beat = actor_class.options().remote().beat.options().remote
    beat.return_value.future.return_value = answer
    monkeypatch.setattr(handle, "_ACTOR_CLASS", actor_class)
    monkeypatch.setattr(handle, "_MIN_INTERVAL_S", 0)
    monkeypatch.setattr(handle, "_MAX_INTERVAL_S", 100)
    monkeypatch.setattr("ray.kill", Mock())

    worker = portal.call(handle.WorkerHandle, FIRST_STAGE, {}, None)
    portal.call(asyncio.sleep, 0.1)
    assert beat.call_count == 1
    assert portal.call(worker.read_busy_s) == 1.5
    portal.call(asyncio.sleep, 0.1)
    assert beat.call_count == 2
    portal.call(worker.kill)
