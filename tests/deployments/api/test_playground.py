"""The playground, in Chromium. The answers come from a script, since no model at hand draws boxes."""

import asyncio
import base64
import io
import json
import os
import random
import shutil
import subprocess

import av
import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from deployments.ingress.errors import unavailable
from engine.types import Output
from tests.support.api import local_api
from tests.support.http import wait_for

KEY = "a-secret-key"
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><b>bold"
HANG = object()
DESKTOP = {"width": 1280, "height": 720}
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


class ScriptedModel:
    """Answers with `script`: pieces of text, an error to raise, or HANG to wait until the request is cancelled."""

    def __init__(self, engine):
        self._limits, self._encode = engine.limits, engine.tokenizer.encode
        self.script, self.requests, self.running, self.ending = [], [], 0, "stop"

    async def probe(self):
        return self._limits

    limits = probe

    async def generate(self, request, stream, record):
        self.requests.append(request)
        self.running += 1
        try:
            yield []
            for step in self.script:
                if step is HANG:
                    await asyncio.Event().wait()
                if isinstance(step, Exception):
                    raise step
                yield [Output(token, "" if i else step, None, (), None) for i, token in enumerate(self._encode(step))]
            yield [Output(0, "", None, (), self.ending)]
        finally:
            self.running -= 1


@pytest.fixture(scope="module")
def site(engine):
    with local_api(engine, ScriptedModel(engine), api_key=KEY, model_id="Qwen/Qwen2-VL-2B-Instruct") as api:
        yield api


@pytest.fixture
def model(site):
    site.service.model.script, site.service.model.ending = ["Fine."], "stop"
    return site.service.model


@pytest.fixture(scope="module")
def tab(site):
    """One for all the tests, because loading it takes longer than most of them."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium or google-chrome on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])
        page = browser.new_page(viewport=DESKTOP, permissions=["clipboard-read", "clipboard-write"])
        page.set_default_timeout(20_000)
        expect.set_options(timeout=20_000)
        page.goto(site.url)
        yield page
        browser.close()


@pytest.fixture
def page(tab, model):
    """Fails the test on a script error, or on anything that the content policy blocks."""
    script = """(key) => {
        for (const button of document.querySelectorAll("#clear, #tray button")) button.click();
        for (const field of document.querySelectorAll("#text, aside input")) field.value = field.defaultValue;
        document.querySelector("#units").value = "";
        document.querySelector("#key").value = key;
    }"""
    tab.evaluate(script, KEY)
    yield tab
    tab.set_viewport_size(DESKTOP)
    assert tab.page_errors() == []
    assert [message.text for message in tab.console_messages() if "Content Security Policy" in message.text] == []


def picture(width, height, kind="PNG"):
    noise = random.Random(0).randbytes(3 * width * height)
    Image.frombytes("RGB", (width, height), noise).save(file := io.BytesIO(), kind)
    return file.getvalue()


def pick(page, name, data, kind="image/png"):
    page.locator("#picker").set_input_files({"name": name, "mimeType": kind, "buffer": data})


def hand_over(page, how, name, data, kind):
    """Drops or pastes a file."""
    script = """([how, name, data, type]) => {
        const files = new DataTransfer();
        files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, {type}));
        const Kind = how === "drop" ? DragEvent : ClipboardEvent;
        document.body.dispatchEvent(new Kind(how, {dataTransfer: files, clipboardData: files, bubbles: true}));
    }"""
    page.evaluate(script, [how, name, base64.b64encode(data).decode(), kind])


def send(page, text):
    """Returns the request's body."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def ask(page, text):
    body = send(page, text)
    page.wait_for_function("() => document.querySelector('#stop').hidden")
    return body


def retry(page):
    with page.expect_request(CHAT) as sent:
        page.get_by_role("button", name="Retry").last.click()
    page.wait_for_function("() => document.querySelector('#stop').hidden")
    return sent.value.post_data_json


def copied_command(page):
    last(page, "footer").get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def stored_files(page):
    script = """async () => {
        const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
        const database = await result(indexedDB.open("playground /"));
        return (await result(database.transaction("files").objectStore("files").getAll())).map(({file}) => file.name);
    }"""
    return page.evaluate(script)


def last(page, selector):
    return page.locator("article").last.locator(selector)


def marks(page):
    """Each mark's label and its left, top, right and bottom on the screen, in percent of the picture."""
    script = """async (drawing) => {
        await drawing.querySelector("img")?.decode();
        const frame = drawing.querySelector("img, .blank").getBoundingClientRect();
        return [...drawing.querySelectorAll(".mark")].map((mark) => {
            const {left, top, right, bottom} = mark.querySelector("polygon, .point").getBoundingClientRect();
            const place = (x, y) => [(x - frame.x) / frame.width, (y - frame.y) / frame.height];
            const edges = [...place(left, top), ...place(right, bottom)];
            return [mark.textContent, ...edges.map((edge) => Math.round(100 * edge))];
        });
    }"""
    return [tuple(mark) for mark in last(page, ".drawing").evaluate(script)]


def test_the_page_needs_no_key_and_serves_only_its_own_files(site):
    with httpx.Client(base_url=site.url) as client:
        assert "default-src 'none'" in client.get("/").raise_for_status().headers["content-security-policy"]
        for name in ("missing.js", "..%2Fplayground.py", "%2E%2E"):
            assert client.get(f"/playground/{name}").status_code == 404


def test_a_conversation_with_picked_dropped_and_pasted_files(page, model, engine):
    files = [picture(56, 28), picture(90, 60), picture(28, 84)]
    pick(page, "picked.png", files[0])
    hand_over(page, "drop", "unwanted.png", files[0], "image/png")
    hand_over(page, "drop", "dropped.png", files[1], "image/png")
    hand_over(page, "paste", "pasted.png", files[2], "image/png")
    page.get_by_label("Remove unwanted.png").press("Enter")
    page.get_by_label("Temperature").fill("0.5")
    page.get_by_label("Max tokens").fill("77")
    model.script = ["A <|box_start|>", "(1,2)<|box_end|> 猫"]
    [first] = ask(page, "What are these?")["messages"]

    assert [base64.b64decode(part["image_url"]["url"].split(",")[1]) for part in first["content"][:3]] == files
    request = model.requests[-1]
    sampling = request.sampling
    assert (sampling.temperature, sampling.max_tokens, sampling.skip_special_tokens) == (0.5, 77, False)
    expect(last(page, ".answer .text")).to_have_text("".join(model.script))
    count = 1 + sum(len(engine.tokenizer.encode(piece)) for piece in model.script)
    expect(last(page, ".figures")).to_contain_text(f"{len(request.token_ids)} tokens in{count} out")
    expect(last(page, ".figures")).to_contain_text("to first token")
    expect(last(page, "figcaption").nth(1)).to_have_text("dropped.png90×60 → 84×56 · 6 tokens")  # noqa: RUF001

    answer = {"role": "assistant", "content": "".join(model.script)}
    assert ask(page, "And?")["messages"] == [first, answer, {"role": "user", "content": "And?"}]
    page.get_by_role("button", name="New chat").press("Enter")
    assert ask(page, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]


def test_the_sample_can_be_sent_at_once(page):
    page.get_by_role("button", name="Try a sample").press("Enter")
    with page.expect_response(CHAT) as answered:
        page.keyboard.press("Enter")
    assert answered.value.ok
    [message] = answered.value.request.post_data_json["messages"]
    assert [part["type"] for part in message["content"]] == ["image_url", "text"]


def test_a_video_is_known_by_its_name_and_shown(page):
    with av.open(file := io.BytesIO(), "w", "webm") as clip:
        stream = clip.add_stream("libvpx", rate=2, width=64, height=48)
        for frame in [*(av.VideoFrame.from_image(Image.new("RGB", (64, 48))) for _ in range(4)), None]:
            clip.mux(stream.encode(frame))
    hand_over(page, "drop", "clip.webm", file.getvalue(), "")
    ask(page, "What happens?")
    expect(last(page, "figcaption")).to_contain_text("4 frames")
    expect(last(page, "video")).to_have_js_property("videoWidth", 64)


def test_frames_that_a_video_lost_are_reported(page):
    sizes = dict.fromkeys(["width", "height", "processed_width", "processed_height"], 56)
    chunk = {"model": "m", "choices": [], "media": [sizes | {"frames": 4, "lost_frames": 1, "tokens": 8}]}
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n"), times=1)
    pick(page, "cut.mp4", b"only the scripted reply matters", "video/mp4")
    ask(page, "What happens?")
    expect(last(page, "figcaption")).to_contain_text("4 frames · 1 lost to damage · 8 tokens")


def test_a_refused_message_comes_back_and_is_left_out_of_the_history(page):
    pick(page, "broken.png", b"not a picture")
    ask(page, "What happens?")
    expect(last(page, ".error")).to_contain_text("400: ")
    expect(page.get_by_label("Message")).to_have_value("What happens?")
    page.get_by_label("Remove broken.png").press("Enter")
    assert ask(page, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]


def test_boxes_and_points_land_on_the_picture(page, model):
    pick(page, "unshowable.tiff", picture(112, 56, "TIFF"), "image/tiff")
    pick(page, "tall.png", picture(280, 560))  # taller than it is shown
    model.script = [
        "<|object_ref_start|>cats<|object_ref_end|><|box_start|>(100,200),",
        "(500,900)<|box_end|><|box_start|>(900,900),(1200,700)<|box_end|> or <|box_start|>(250,750)<|box_end|>",
        "<|quad_start|>(100,100),(300,150),(280,400),(50,300)<|quad_end|> <|box_start|>(1,2,3)<|box_end|>",
        '```json\n[{"label": "a {b}", "bbox_2d": [70, 140, 140, 280]}, {"point_2d": [140, 420]}, {"bbox_2d": "no"}]```',
        '<points x1="10" y1="20" x2="30" y2="40" alt="eyes">eyes</points> <|box_start|>(5,5),(9',
    ]
    ask(page, "Find them.")
    on_the_grid = [
        ("cats", 10, 20, 50, 90),
        ("cats", 90, 70, 100, 90),
        ("", 25, 75, 25, 75),
        ("", 5, 10, 30, 40),
        ("a {b}", 7, 14, 14, 28),
        ("", 14, 42, 14, 42),
        ("eyes", 1, 2, 1, 2),
        ("eyes", 3, 4, 3, 4),
    ]
    assert marks(page) == on_the_grid

    page.get_by_label("Picture to draw on").select_option(index=0)
    blank = last(page, ".drawing .blank").bounding_box()
    assert blank["width"] == 2 * blank["height"]
    assert marks(page) == on_the_grid

    page.get_by_label("Box units").select_option("processed_pixels")
    ask(page, "Again.")
    assert marks(page)[4:6] == [("a {b}", 25, 25, 50, 50), ("", 50, 75, 50, 75)]

    page.get_by_label("Box units").select_option("1024")
    assert ask(page, "Again.")["box_units"] == 1024


def pdf(*sizes):
    first, *rest = (Image.new("RGB", size, "white") for size in sizes)
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=rest, resolution=72)
    return file.getvalue()


def test_pdfs_send_their_chosen_pages_and_each_page_can_be_drawn_on(page, model):
    pick(page, "whole.pdf", pdf((54, 54), (54, 27)), "application/pdf")
    pick(page, "part.pdf", pdf(*[(27, 54)] * 5), "")
    page.get_by_label("Pages of part.pdf").fill("9")
    ask(page, "Read.")
    expect(last(page, ".error")).to_contain_text("“part.pdf” has no page 9")
    page.get_by_label("Pages of part.pdf").fill("3, 4-")  # as if they went on from the first file's
    model.script = ['<p data-bbox="100 200 500 900">Hi</p>']
    ask(page, "Read.")
    assert len(model.requests[-1].spans) == 5
    for _ in range(2):
        expect(last(page, "figcaption")).to_contain_text(["whole.pdf2 of 2 pages", "part.pdf3 of 5 pages"])
        page.get_by_label("Picture to draw on").select_option("2. whole.pdf, page 2")
        sheet = last(page, ".drawing .blank").bounding_box()
        assert (round(sheet["width"] / sheet["height"]), marks(page)) == (2, [("p", 10, 20, 50, 90)])
        page.reload()
    page.get_by_label("API key").fill(KEY)
    assert [part["file"].get("pages") for part in ask(page, "And?")["messages"][0]["content"][:2]] == [None, "3, 4-"]


def test_a_web_page_named_like_a_pdf_is_not_opened_as_one(page):
    pick(page, "page.pdf", b"<h1>Hi</h1>", "text/html")
    with page.expect_popup() as opened:
        page.get_by_label("Open page.pdf").click()
    with opened.value as popup:
        assert popup.evaluate("document.contentType") == "application/pdf"


def test_a_loop_is_ended_and_says_so(page, model):
    model.ending = "repetition"
    assert ask(page, "Hi")["repetition_detection"] == "auto"
    expect(last(page, ".ending")).to_have_text("Ended because it repeated itself")


def test_answers_labels_and_file_names_stay_text(page, model):
    pick(page, f"{MARKUP}.png", picture(56, 56))
    expect(page.locator("#tray span")).to_have_text(f"{MARKUP}.png")
    model.script = [f"<|object_ref_start|>{MARKUP}<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>"]
    ask(page, MARKUP)
    expect(last(page, ".text")).to_have_text([MARKUP, model.script[0]])
    expect(last(page, "figcaption b")).to_have_text(f"{MARKUP}.png")
    expect(last(page, ".label")).to_have_text(MARKUP)


def test_an_answer_streams_and_can_be_stopped(page, model):
    for stop in (page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape")):
        model.script = ["So far", HANG]
        send(page, "Go on.")
        expect(last(page, ".answer .text")).to_have_text("So far")
        assert model.running == 1
        stop()
        expect(last(page, ".ending")).to_have_text("Stopped")
        wait_for(lambda: model.running == 0, 10, every=0.01)
        expect(page.get_by_label("Message")).to_be_focused()


def test_errors_are_shown(page, model):
    model.script = ["So far", unavailable(f"The replica was lost. {MARKUP}")]
    ask(page, "Hi")
    expect(last(page, ".error")).to_have_text(f"The replica was lost. {MARKUP}")

    page.route(CHAT, lambda route: route.fulfill(status=502, body="Bad Gateway"), times=1)
    ask(page, "Hi")
    expect(last(page, ".error")).to_have_text("502: Bad Gateway")

    chunk = json.dumps({"choices": [{"delta": {"content": "Half"}}]})
    page.route(CHAT, lambda route: route.fulfill(body=f": waiting\n\ndata: {chunk}\r\n\r\n"), times=1)
    ask(page, "Hi")
    expect(last(page, ".answer .text")).to_have_text("Half")
    expect(last(page, ".error")).to_contain_text("closed before the answer was complete")


def test_a_failed_turn_stays_and_a_retry_puts_it_back_in_the_conversation(page, model):
    ask(page, "One")
    page.route(CHAT, lambda route: route.abort("connectionrefused"), times=1)
    pick(page, "kept.png", picture(56, 56))
    failed = ask(page, "Two")
    expect(page.get_by_label("Message")).to_have_value("")
    assert len(ask(page, "Three")["messages"]) == 3
    expect(page.locator(".question .text")).to_have_text(["One", "Two", "Three"])
    expect(page.locator(".left-out")).to_contain_text("The model does not see this turn")

    model.script = ["Back."]
    assert retry(page)["messages"] == failed["messages"]
    expect(page.locator(".answer .text")).to_have_text(["Fine.", "Back.", "Fine."])
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    contents = [message["content"] for message in ask(page, "Four")["messages"]]
    assert contents == ["One", "Fine.", failed["messages"][2]["content"], "Back.", "Three", "Fine.", "Four"]


@pytest.mark.parametrize("script", [["Half", unavailable("Lost.")], []], ids=["broken off", "empty"])
def test_any_turn_that_is_left_out_can_be_retried_with_other_settings(page, model, script):
    model.script = script
    ask(page, "Hi")
    model.script = ["Whole."]
    page.get_by_label("Max tokens").fill("9")
    assert retry(page)["max_tokens"] == 9
    expect(page.locator(".answer .text")).to_have_text(["Whole."])


def test_the_docs_show_the_chat_route_and_need_no_other_host(page, site):
    docs, asked = page.context.browser.new_page(), []
    docs.on("request", lambda request: asked.append(request.url))
    docs.goto(f"{site.url}/docs")
    docs.get_by_text("/v1/chat/completions").first.click()
    expect(docs.locator(".opblock.is-open")).to_contain_text("data:image/png;base64,")
    docs.get_by_role("tab", name="Schema").first.click()
    expect(docs.locator(".opblock.is-open")).to_contain_text("Only requests with the same salt share")
    docs.close()
    assert [url for url in asked if not url.startswith((site.url, "data:"))] == []


def test_the_chat_outlasts_a_visit_to_the_docs_and_a_reload(page, model):
    pick(page, "sent.png", picture(56, 56))
    page.get_by_label("Temperature").fill("0.5")
    model.script = [f"{MARKUP}<|box_start|>(100,200),(500,900)<|box_end|>"]
    [first] = ask(page, "Find it.")["messages"]
    page.route(CHAT, lambda route: route.abort(), times=1)
    ask(page, "Lost")
    pick(page, "unsent.png", picture(28, 28) + bytes(4 * 2**20))  # in base64, more than sessionStorage holds
    page.get_by_label("Message").fill("Unsent")
    expect(page.locator("#tray span")).to_have_text("unsent.png")
    shown, command = page.locator("#log").text_content(), copied_command(page)

    page.get_by_role("link", name="API docs").click()
    page.go_back()
    expect(page.locator("#log")).to_have_text(shown)
    page.reload()
    expect(page.locator("#log")).to_have_text(shown)
    expect(page.locator(".drawing img")).to_have_js_property("naturalWidth", 56)
    expect(page.locator("#tray span")).to_have_text("unsent.png")
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.get_by_label("API key").fill(KEY)
    assert copied_command(page) == command
    page.get_by_label("Remove unsent.png").click()
    body = ask(page, "And?")
    assert body["messages"][:2] == [first, {"role": "assistant", "content": model.script[0]}]
    assert (len(body["messages"]), body["temperature"]) == (3, 0.5)


def test_files_leave_the_browsers_storage_with_the_chat_or_after_a_day(page):
    for name in ("sent.png", "removed.png"):
        pick(page, name, picture(28, 28))
    page.get_by_label("Remove removed.png").click()
    ask(page, "Hi")
    assert stored_files(page) == ["sent.png"]
    page.get_by_role("button", name="New chat").click()
    assert stored_files(page) == []

    pick(page, "old.png", picture(28, 28))
    ask(page, "Hi")
    two_days_on = """async () => {
        const [storage, now] = [await import("./playground/storage.js"), Date.now];
        Date.now = () => now() + 48 * 3600 * 1000;
        await storage.deleteOldFiles();
        Date.now = now;
    }"""
    page.evaluate(two_days_on)
    page.reload()
    expect(page.locator("#notice")).to_have_text("The browser no longer has these files: old.png.")
    expect(last(page, ".text")).to_have_text(["Hi", "Fine."])


def test_the_page_works_where_the_browser_denies_storage(tab, site, model):
    deny = """for (const name of ["sessionStorage", "indexedDB"]) {
        Object.defineProperty(window, name, {get() { throw new DOMException("Denied.", "SecurityError"); }});
    }"""
    with tab.context.browser.new_page() as page:
        page.add_init_script(deny)
        page.goto(site.url)
        page.get_by_label("API key").fill(KEY)
        pick(page, "a.png", picture(28, 28))
        ask(page, "Hi")
        expect(last(page, ".answer .text")).to_have_text("Fine.")
        assert page.page_errors() == []


def test_a_second_click_neither_cancels_nor_repeats(page, model):
    model.script = ["So far", HANG]
    page.get_by_role("button", name="Try a sample").dblclick()
    expect(page.locator("#tray li")).to_have_count(1)
    box = page.get_by_role("button", name="Send").bounding_box()
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.dblclick(*spot)
    expect(last(page, ".answer .text")).to_have_text("So far")
    page.mouse.click(*spot)  # too late to count as a double click
    expect(page.locator("article")).to_have_attribute("aria-busy", "true")
    assert model.running == 1


def test_enter_in_a_setting_keeps_the_value_and_sends_nothing(page):
    page.get_by_label("Message").fill("Not yet")
    for label, value in [("Temperature", "0.25"), ("Max tokens", "7"), ("API key", KEY)]:
        page.get_by_label(label).fill(value)
        page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_have_value("Not yet")
    body = ask(page, "Now")
    assert (body["temperature"], body["max_tokens"], len(body["messages"])) == (0.25, 7, 1)


def test_an_error_names_the_file_at_fault(page):
    good, odd_name = picture(56, 56), f"$& {MARKUP}.png"
    pick(page, "first.png", good)
    ask(page, "One")
    for name, data, kind, expected in [
        (odd_name, good[:-200], "image/png", f"“{odd_name}”"),  # its header is sound
        ("clip.mp4", b"not a video", "video/mp4", "“clip.mp4”"),
        ("good.png", b"not a picture", "image/png", "“good.png” (file 2)"),
    ]:
        pick(page, "good.png", good)
        pick(page, name, data, kind)
        ask(page, "Two")
        expect(last(page, ".error")).to_contain_text(expected)
        expect(last(page, ".error")).not_to_contain_text("messages[")
        for _ in range(2):
            page.locator("#tray button").first.press("Enter")

    error = {"message": "Too large.", "param": "messages[0].content[0].image_url"}
    page.route(CHAT, lambda route: route.fulfill(status=400, json={"error": error}), times=1)
    ask(page, "Three")
    expect(last(page, ".error")).to_have_text("400: “first.png” in an earlier message: Too large.")
    retry(page)
    expect(page.get_by_label("Message")).to_have_value("")  # or it would be sent twice


@pytest.mark.parametrize(("key", "problem"), [("", "needs a key"), ("wrong 猫", "did not accept the key")])
def test_a_missing_or_wrong_key_leads_to_its_field(page, key, problem):
    page.get_by_label("API key").fill(key)
    page.set_viewport_size({"width": 390, "height": 664})  # where the field is folded away
    ask(page, "Hi")
    expect(last(page, ".error")).to_contain_text(f"{problem}. Enter it in the API key field")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.insert_text(KEY)
    retry(page)
    expect(page.locator(".answer .text")).to_have_text(["Fine."])


@pytest.mark.parametrize(("width", "height"), [(390, 664), (320, 568), (844, 340), (568, 320)])
def test_on_a_phone_the_chat_has_the_room_and_the_settings_fold_away(page, model, width, height):
    page.set_viewport_size({"width": width, "height": height})
    model.script = ["A long answer. " * 200]
    ask(page, "Hi")
    room = page.locator("#scroller").bounding_box()
    assert room["width"] == width
    assert room["height"] > 0.65 * height
    assert page.evaluate("document.documentElement.scrollWidth") == width
    expect(page.get_by_label("Temperature")).to_be_hidden()

    fold = page.get_by_role("button", name="Settings")
    fold.click()
    for control in (page.get_by_label("API key"), page.get_by_role("button", name="Send"), last(page, "footer")):
        expect(control).to_be_in_viewport(ratio=0.99)
    assert page.locator("#scroller").bounding_box()["width"] > 0.6 * width
    page.get_by_label("Max tokens").fill("0")
    fold.click()
    expect(page.get_by_label("Max tokens")).to_be_hidden()
    page.get_by_label("Message").fill("Again")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Max tokens")).to_be_focused()  # a value that cannot be sent unfolds them
    expect(page.locator("article")).to_have_count(1)


@pytest.mark.parametrize("names", [["reasoning", "reasoning_content"], ["reasoning_content"]], ids="+".join)
def test_reasoning_is_shown_once_and_apart_from_the_answer(page, names):
    deltas = [*(dict.fromkeys(names, piece) | {"content": ""} for piece in ("Hm. ", MARKUP)), {"content": "Yes."}]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": "stop"}]
    stream = "".join(f"data: {json.dumps({'model': 'm', 'choices': [choice]})}\n\n" for choice in choices)
    page.route(CHAT, lambda route: route.fulfill(body=f"{stream}data: [DONE]\n\n"), times=1)
    ask(page, "Is it?")
    expect(last(page, ".reasoning p")).to_have_text(f"Hm. {MARKUP}")
    expect(last(page, ".reasoning p")).to_be_visible()
    expect(last(page, ".answer .text")).to_have_text("Yes.")


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl on PATH")
@pytest.mark.parametrize(("shell", "plain_http"), [("sh", False), ("bash", True)])
def test_the_copied_command_repeats_the_request(page, model, shell, plain_http):
    page.get_by_label("Temperature").fill("1" if plain_http else "")  # a checkpoint's default may sample too
    if plain_http:  # loopback counts as secure, so the API has to be hidden
        page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true}) && null")
    pick(page, "large.png", picture(224, 224))
    ask(page, f'It\'s "{shell}": $HOME `id` $(id) \\n \\\nJSON\n!! \t猫 \x01\x7f\x85')
    sent = model.requests[-1]
    page.get_by_role("button", name="Copy as curl").press("Enter")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("delete navigator.clipboard && navigator.clipboard.readText()")

    assert KEY not in command
    assert len(command) > 128 * 1024  # Linux's limit for one argument
    environment = {"PATH": os.environ["PATH"], "API_KEY": KEY}
    ran = subprocess.run([shell], input=command, env=environment, capture_output=True, text=True, timeout=30)
    assert ran.stdout.endswith("data: [DONE]\n\n"), ran.stderr
    repeated = model.requests[-1]
    assert repeated is not sent
    assert repeated.sampling == sent.sampling  # the seed among them
    assert repeated.token_ids.tolist() == sent.token_ids.tolist()
    assert repeated.spans[0].image.key == sent.spans[0].image.key
