"""PDFs and TIFFs in each wire format, through the formats' own clients."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import PIL.Image
import pypdfium2
import pytest

from deployments.ingress.media import decoding
from engine.media.documents.pdf import PdfPage
from tests.support.api import local_api
from tests.support.chats import A, data_url, image_part, noise, saved
from tests.support.checkpoints import load
from tests.support.documents import HELVETICA, grey_page, page, pdf, tiff
from tests.support.http import picture_host, wait_for
from tests.support.tgi import http
from tests.support.videos import refusal, seen, send

GREYS = pdf(*map(grey_page, range(1, 101)))  # each page's level is its number
QUESTION = {"type": "text", "text": "Read this."}


def b64(data):
    return base64.b64encode(data).decode()


def file_part(data, **options):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": data_url(data), **options}}


def levels(api):
    return [span.image.pixels.max() for span in api.last_request.spans]


def prompt(api):
    return api.engine.tokenizer.backend.decode(api.last_request.token_ids.tolist(), False).replace("<|image_pad|>", "")


@pytest.fixture(scope="module")
def served(make_engine):
    """A server that computes every prompt anew, and the URL of a PDF that it may fetch."""
    engine = make_engine(prefix_caching=False, max_cached_image_tokens=0)
    with picture_host({"/a.pdf": GREYS}) as (host, _), local_api(engine, allowed_media_hosts=host) as api:
        yield api, f"http://{host}/a.pdf"


@pytest.fixture
def api(served):
    return served[0]


@pytest.fixture
def url(served):
    return served[1]


def test_a_pdf_gives_the_log_probabilities_of_its_pages_as_pictures(api):
    resources = f"/Resources << /Font << /F {HELVETICA} >> >>"
    data = pdf(
        page("BT /F 11 Tf 9 30 Td (Rent is due.) Tj ET", f"/MediaBox [0 0 84 56] {resources}"),
        page("0 0 1 rg BT /F 9 Tf 5 9 Td (Signed) Tj ET", f"/MediaBox [0 0 70 42] /Rotate 90 {resources}"),
    )
    with pypdfium2.PdfDocument(data) as document:
        pictures = [image_part(data_url(saved(each.render(scale=2).to_pil()))) for each in document]

    def answer(*parts):
        client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none")
        messages = [{"role": "user", "content": [*parts, QUESTION]}]
        reply = client.chat.completions.create(
            model="m", messages=messages, max_tokens=4, temperature=0, logprobs=True, top_logprobs=5
        )
        assert len(reply.choices[0].logprobs.content) == 4
        return reply.choices[0].logprobs, reply.usage.prompt_tokens

    assert answer(file_part(data, dpi=144)) == answer(*pictures) != answer(file_part(data, dpi=144, pages="2,1"))
    # At 150 dpi the pages are not whole tokens, so the pictures are those that the model saw.
    same = [image_part(data_url(saved(PIL.Image.fromarray(pixels)))) for pixels in seen(api, file_part(data))]
    assert answer(file_part(data)) == answer(*same)


def test_every_spelling_of_a_chat_part(api, url):
    response = send(
        api,
        file_part(GREYS, pages="1-2"),
        {"type": "file", "file": {"file_data": b64(GREYS), "file_id": None}, "pages": 3},
        {"type": "file", "file": {"file_data": url, "pages": [4, 5]}, "pages": "9"},
        {"type": "image_url", "image_url": {"url": url, "pages": "6", "dpi": 72}},
        {"type": "image", "image": data_url(GREYS), "pages": "100-", "max_pixels": 56 * 112},
        file_part(A),
    )
    media = response.json()["media"]
    assert [each.get("page") for each in media] == [*levels(api)[:-1], None] == [1, 2, 3, 4, 5, 6, 100, None]
    assert [(each["width"], each["processed_width"]) for each in media[4:7]] == [(234, 224), (112, 112), (234, 112)]
    assert [media[0][name] for name in ("type", "page_count", "page_width", "page_height")] == ["image", 100, 112, 56]


def test_a_tiff_sent_as_an_image_gives_all_its_pages(api):
    pictures = [noise(56, 84, seed) for seed in range(3)]
    part = image_part(data_url(tiff(*pictures)))
    assert np.array_equal(seen(api, part), pictures)
    assert np.array_equal(seen(api, part | {"pages": "3"}), pictures[2:])


def test_responses(api, url):
    content = [
        {"type": "input_file", "filename": "a.pdf", "file_data": data_url(GREYS), "pages": "7"},
        {"type": "input_image", "image_url": url, "pages": "8", "dpi": 72},
    ]
    output = [{"type": "input_file", "file_url": url, "file_id": None, "detail": "low", "pages": "9", "dpi": 900}]
    items = [
        {"role": "user", "content": content},
        {"type": "function_call", "call_id": "1", "name": "open", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none")
    media = client.responses.create(model="m", input=items, max_output_tokens=1).media
    assert levels(api) == [7, 8, 9]
    assert [each["processed_width"] for each in media] == [224, 112, 700]
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[0\].file_id: This server stores nothing"):
        client.responses.create(
            model="m", input=[{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]
        )


def test_messages(api, url):
    def document(source, **fields):
        return {"type": "document", "source": source, **fields}

    def user(*blocks):
        return {"role": "user", "content": list(blocks)}

    inline = {"type": "base64", "media_type": "application/pdf", "data": io.BytesIO(pdf(grey_page(1), grey_page(2)))}
    picture = {"type": "image", "source": {"type": "url", "url": url, "pages": "4"}}
    result = [document({"type": "content", "content": [QUESTION, picture]}, title="Notes")]
    messages = [
        user(document(inline), document({"type": "url", "url": url}, pages="3", title="Lease", context="From May")),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "open", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "1", "content": result}),
    ]
    client = anthropic.Anthropic(base_url=api.url, api_key="none").messages
    client.create(model="m", max_tokens=1, messages=messages)
    image = "<|vision_start|><|vision_end|>"
    assert levels(api) == [1, 2, 3, 4]
    assert f"user\n{image}{image}<document>\nLease\nFrom May\n{image}\n</document>\n" in prompt(api)
    assert f"<document>\nNotes\nRead this.\n{image}\n</document>\n" in prompt(api)
    inline["data"].seek(0)
    assert client.count_tokens(model="m", messages=messages).input_tokens == len(api.last_request.token_ids)
    for block, message in [
        (document({"type": "file", "file_id": "f"}), r"content\[0\].source.file_id: This server stores nothing"),
        (document({"type": "content"}), r"content\[0\].source.content: Field required"),
        (document({"type": "text", "data": "Hi"}, pages="1"), "has no pages"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=message):
            client.create(model="m", max_tokens=1, messages=[user(block)])


def test_tokenize_counts_pages_without_rendering_them(api, monkeypatch):
    count = send(api, part := file_part(GREYS, pages="1-3")).json()["usage"]["prompt_tokens"]
    monkeypatch.setattr(PdfPage, "decode", None)
    body = {"messages": [{"role": "user", "content": [part]}]}
    assert http.post(f"{api.url}/tokenize", json=body).json()["count"] == count


def test_a_page_is_rendered_once_for_all_requests(api):
    first = seen(api, file_part(GREYS, pages="50-51"))
    again = seen(api, file_part(GREYS, pages="51-52"))
    assert again[0] is first[1]
    assert levels(api) == [51, 52]


def test_pictures_do_not_wait_for_pages(api, monkeypatch):
    started, ended = [], []
    monkeypatch.setattr(PdfPage, "decode", lambda self, real=PdfPage.decode: stall(self) or real(self))

    def stall(item):
        started.append(item)
        wait_for(lambda: ended, 10, every=0.01)

    with ThreadPoolExecutor(1) as thread:
        pages = thread.submit(send, api, file_part(GREYS, pages="60-99", dpi=20))
        wait_for(lambda: len(started) >= decoding._THREADS["pdf"], every=0.01)
        assert send(api, image_part(data_url(saved(noise(57, 58))))).status_code == 200
        assert not pages.done()
        ended.append(True)
        assert pages.result().status_code == 200
    api.assert_nothing_is_held()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([file_part(GREYS)], "has 100 images and pages; the limit is 64 (--max-images)"),
        ([file_part(A), file_part(GREYS)], 'messages[0].content[1] gives 100 of them. Pick fewer with "pages"'),
        ([file_part(GREYS, pages="1-40")] * 2, "has 80 images and pages"),
        ([file_part(GREYS, pages="1-999999999")], "has no page 999999999: its pages are numbered from 1 to 100"),
        ([file_part(A, pages="2")], "has no page 2"),
        ([file_part(GREYS, pages="0")], "messages[0].content[0].file.pages: Pages are numbered from 1"),
        ([file_part(GREYS, pages=[])], "file.pages: Pages are given as"),
        ([file_part(GREYS, pages=True)], "file.pages: Pages are given as"),
        ([file_part(GREYS, dpi=0)], "messages[0].content[0].file.dpi: "),
        ([file_part(pdf(page(), password="a"))], "The PDF at messages[0].content[0] is encrypted"),
        ([{"type": "file", "file": {"file_id": "f"}}], "content[0].file.file_id: This server stores nothing"),
        ([{"type": "file", "file": {"filename": "a"}}], "content[0].file.file_data: Exactly one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_place_and_the_cause(api, parts, message):
    assert message in refusal(api, *parts)


def test_retrieval_takes_pages_within_its_limits(tiny):
    settings = {"max_images": 3, "max_videos": 0, "max_retrieval_inputs": 2}
    with local_api(load(tiny, task="embed"), **settings) as api:

        def embed(*choices):
            inputs = [{"content": [file_part(GREYS, pages=pages)]} for pages in choices]
            return http.post(f"{api.url}/v1/embeddings", json={"input": inputs}).json()

        assert len(embed("1", "2-3")["data"]) == 2
        assert sorted(len(request.spans) for request in api.service.model.requests) == [1, 2]
        assert "has 6 images and frames; the limit is 5" in embed("1-3", "4-6")["error"]["message"]
