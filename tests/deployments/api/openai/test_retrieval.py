"""The retrieval routes, through the `openai` client and as vLLM's users call them."""

import base64

import numpy as np
import openai
import pytest
import torch

from deployments.cli.verify.reference import Reference
from deployments.ingress import exchange
from engine.prompt.retrieval import late_interaction_chat
from tests.support import retrieval
from tests.support.api import local_api
from tests.support.chats import A, B, as_openai, data_url, image_part, user
from tests.support.checkpoints import load
from tests.support.tgi import http

PAGE = {"content": [image_part(data_url(A))]}
DOCUMENTS, AS_PARTS = ["A dog.", PAGE, "Tax forms."], [["A dog."], [A], ["Tax forms."]]


@pytest.fixture(scope="module")
def embedding(standin, tmp_path_factory):
    folder = retrieval.write_embedder(standin("qwen3_vl"), tmp_path_factory.mktemp("embedder") / "model")
    with local_api(load(folder, task="embed"), max_images=3, max_videos=0, max_retrieval_inputs=300) as api:
        yield api


@pytest.fixture(scope="module")
def vector(standin):
    reference = Reference(standin("qwen3_vl"), **retrieval.QWEN_PIXELS)
    return lambda *args, **options: retrieval.embedding(reference, *args, **options).tolist()


def post(api, path, status=200, **body):
    response = http.post(api.url + path, json=body)
    assert response.status_code == status, response.text
    return response.json()


def embed(api, **body):
    return [item["embedding"] for item in post(api, "/v1/embeddings", **body)["data"]]


def close(values):
    return pytest.approx(values, abs=1e-4)


def test_the_openai_client_gets_the_reference_vectors_on_its_defaults(embedding, vector):
    client = openai.OpenAI(base_url=f"{embedding.url}/v1", api_key="unused")
    reply = client.embeddings.create(model="any", input=["A dog.", "Tax forms."])  # it asks for base64
    assert [item.embedding for item in reply.data] == [close(vector(["A dog."])), close(vector(["Tax forms."]))]
    assert reply.usage.prompt_tokens == sum(len(each.token_ids) for each in embedding.service.model.requests[-2:])
    [short] = client.embeddings.create(model="any", input="A dog.", dimensions=64).data
    assert short.embedding == close(vector(["A dog."], dimensions=64))
    embedding.assert_nothing_is_held()


def test_every_way_to_send_one_page_gives_one_vector(embedding, vector):
    system, [question] = {"role": "system", "content": "Find it."}, as_openai(user(A, "Words"))
    by_hand = {
        "continue_final_message": True,
        "add_special_tokens": True,
    }  # what Qwen's model card has vLLM's users send
    for body in [
        {"messages": [system, question]},
        {"messages": [[system, question]]},
        {"messages": as_openai(user("Words", A)), "instruction": "Find it"},
        {"input": [system, question]},
        {"input": [{"content": question["content"]}], "instruction": "Find it."},
        {"messages": [system, question, {"role": "assistant", "content": [{"type": "text", "text": ""}]}], **by_hand},
        {"messages": [system, question], "add_generation_prompt": True, "add_special_tokens": True},
    ]:
        assert embed(embedding, **body) == [close(vector([A, "Words"], "Find it."))]


def test_a_prompt_that_is_written_out_or_tokenized_is_not_wrapped_again(embedding, vector):
    written = "<|im_start|>system\nFind it.<|im_end|>\n<|im_start|>user\nWords<|im_end|>\n<|im_start|>assistant\n"
    assert embed(embedding, input=written) == [close(vector(["Words"], "Find it."))]
    assert (
        embed(embedding, input=[embedding.last_request.token_ids.tolist()] * 2)
        == [close(vector(["Words"], "Find it."))] * 2
    )


def test_hundreds_of_inputs_keep_their_order(embedding, vector):
    vectors = embed(embedding, input=[f"{n % 3}" for n in range(300)])
    assert vectors == [close(vector([f"{n}"])) for n in range(3)] * 100
    embedding.assert_nothing_is_held()


def test_truncation(embedding, vector):
    embed(embedding, input="abc")
    length = len(embedding.last_request.token_ids)
    assert embed(embedding, input="abcdef", truncate_prompt_tokens=length) == [close(vector(["abc"]))]
    assert embed(embedding, input="abc", truncate_prompt_tokens=length - 2) == [close(vector(["a"]))]
    post(embedding, "/v1/embeddings", 400, input="abc", truncate_prompt_tokens=length - 3)
    embed(embedding, input="x" * 5000, truncate_prompt_tokens=-1)
    assert len(embedding.last_request.token_ids) == embedding.engine.limits.max_input_tokens
    embed(embedding, input=list(range(9)), truncate_prompt_tokens=2, truncation_side="left")
    assert embedding.last_request.token_ids.tolist() == [7, 8]


def test_an_embedding_model_scores_by_cosine(embedding, vector):
    reply = post(embedding, "/v1/score", text_1="Pets", text_2=DOCUMENTS, instruction="Find pets.")
    expected = [np.dot(vector(["Pets"], "Find pets."), vector(parts)) for parts in AS_PARTS]
    assert [item["score"] for item in reply["data"]] == close(expected)


def test_a_reranker_scores_pairs_and_sorts_them(standin, tmp_path):
    folder = retrieval.write_reranker(standin("qwen3_vl"), tmp_path / "model")
    reference, query = Reference(folder, **retrieval.QWEN_PIXELS), {"content": [image_part(data_url(B))]}
    expected = [retrieval.relevance(reference, [B], parts) for parts in AS_PARTS]
    with local_api(load(folder, task="rerank"), max_images=2) as api:  # for each pair
        results = post(api, "/v1/rerank", query=query, documents=DOCUMENTS)["results"]
        assert [each["index"] for each in results] == np.argsort(expected)[::-1].tolist()
        assert [each["relevance_score"] for each in results] == close(sorted(expected, reverse=True))
        assert {each["index"]: each["document"] for each in results}[1] == {
            "text": None,
            "multi_modal": PAGE["content"],
        }
        assert (
            post(api, "/v2/rerank", query=query, documents=DOCUMENTS, top_n=1)["results"][0]["index"]
            == results[0]["index"]
        )
        paired = post(api, "/score", data_1=["a", "b"], data_2=["c", "d"], instruction="Judge.", use_activation=False)
        logits = torch.tensor([item["score"] for item in paired["data"]])
        assert logits.sigmoid().tolist() == close(
            [retrieval.relevance(reference, [q], [d], "Judge.") for q, d in ("ac", "bd")]
        )
        assert len(post(api, "/v1/rerank", query=query, documents=[PAGE] * 3)["results"]) == 3
        for side in ("right", "left"):  # either would leave the same prompt for every document
            cut = {"truncate_prompt_tokens": 400, "truncation_side": side}
            post(api, "/v1/score", 400, queries="q " * 200, documents=["cats", "dogs"], **cut)
        assert "/v1/rerank" in post(api, "/v1/embeddings", 400, input="a")["error"]["message"]


def test_colqwen_gives_a_vector_for_each_token_and_scores_by_maxsim(tiny, tmp_path, monkeypatch):
    engine = load(retrieval.write_colqwen(tiny, tmp_path)[0])
    query, page = engine.pool([late_interaction_chat(engine.spec.pooling, parts) for parts in (["Total?"], [A])])
    with local_api(engine) as api:
        [item] = post(api, "/pooling", input="Total?", task="token_embed")["data"]
        np.testing.assert_allclose(item["data"], query, atol=1e-5)
        [item] = post(api, "/pooling", messages=as_openai(user(A, "Describe the image.")), encoding_format="base64")[
            "data"
        ]
        np.testing.assert_allclose(np.frombuffer(base64.b64decode(item["data"]), "<f4"), page.ravel(), atol=1e-5)
        [item] = post(api, "/v1/score", queries="Total?", documents=PAGE)["data"]
        assert item["score"] == close(sum(max(float(q @ p) for p in page) for q in query))
        monkeypatch.setattr(exchange, "MAX_POOLED_VALUES", 128 * 50)
        assert "more than 50 tokens" in post(api, "/pooling", 400, input=["Total?"] * 3)["error"]["message"]
        api.assert_nothing_is_held()


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {}, "either input or messages"),
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": ["a"] * 301}, "--max-retrieval-inputs"),
        ("/v1/embeddings", {"input": {"content": PAGE["content"] * 4}}, "--max-images"),
        ("/v1/embeddings", {"input": [{"content": PAGE["content"] * 3}] * 103}, "309 images and frames"),
        ("/v1/embeddings", {"input": "abc", "truncate_prompt_tokens": 20}, "some of its input must be left"),
        ("/v1/embeddings", {"input": PAGE, "truncate_prompt_tokens": 20, "truncation_side": "left"}, "never cut"),
        ("/v1/embeddings", {"input": [40, 41], "instruction": "Find cats."}, "no place for the instruction"),
        ("/v1/embeddings", {"input": "<|im_start|>a", "instruction": "Find cats."}, "no place for the instruction"),
        ("/v1/embeddings", {"input": ["a", {"image": "x"}]}, "input[1].content: Field required"),
        ("/v1/embeddings", {"input": [1, 10**6]}, "token id 1000000"),
        ("/v1/embeddings", {"input": [1, "a"]}, "mixes token ids"),
        ("/v1/embeddings", {"input": "x" * 5000}, "maximum context length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 129}, "the model gives 128"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (
            "/v1/embeddings",
            {"messages": [{"role": "user", "content": [image_part("data:,x")]}]},
            "messages[0].content[0]",
        ),
        ("/pooling", {"input": "a", "task": "token_embed"}, "It gives embed"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "2 queries for 3 documents"),
        ("/v1/rerank", {"query": ["a"], "documents": "b"}, "query must be text"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "generates no text"),
    ],
)
def test_refusals_name_their_cause(embedding, path, body, message):
    assert message in post(embedding, path, 400, **body)["error"]["message"]
    embedding.assert_nothing_is_held()


def test_a_chat_model_says_how_to_get_embeddings(api):
    assert "--task embed" in post(api, "/v1/embeddings", 400, input="a")["error"]["message"]
