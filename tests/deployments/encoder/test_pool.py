"""A real `Replica` and real `Encoder`s in this process. Only Serve's handle differs."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ray.exceptions import RayActorError, RayTaskError

from deployments import app
from deployments.batch.job import Job
from deployments.cli import serve
from deployments.encoder.encoder import Encoder
from deployments.replica import prefetch, remote_encoder
from deployments.replica.prefetch import Prefetcher
from deployments.replica.remote_encoder import MAX_TRIES, RemoteEncoder, encoder_name
from deployments.replica.replica import OtherModel, Replica
from deployments.settings import Settings
from deployments.settings.sources import load_settings
from deployments.transport import relay
from engine.checkpoint.weights import Weights
from engine.errors import ContextOverflow, SetupError
from engine.local import Completion, Options
from engine.output.readouts import pooled
from engine.prompt.retrieval import late_interaction_chat
from engine.runtime.encoder import EncoderRunner
from engine.types import Output
from scripts.models.standin_families import FAMILIES
from tests.support import retrieval
from tests.support.adapters import write_adapter
from tests.support.agreement import assert_agrees, assert_same, greedy
from tests.support.api import LocalShards
from tests.support.chats import CHATS, A, B, noise, png, user
from tests.support.checkpoints import load
from tests.support.documents import scanned

VIDEO = user(B, [png(64, 96, seed) for seed in range(5)], "What moves?")
FALLBACKS, IMAGES = "qwen2vl_encoder_fallbacks_total", "qwen2vl_encoder_images_total"


class Pool:
    """Serve's handle on one encoder. While `present` is clear, calls wait as they do for an encoder that is gone."""

    def __init__(self, config, name):
        runner = EncoderRunner(config, torch.device("cpu"))
        self.encoder = Encoder(name, runner.encode, ThreadPoolExecutor(1), config.max_cached_image_tokens)
        self.present, self.idle = asyncio.Event(), asyncio.Event()
        self.present.set()
        self.idle.set()
        self.calls, self.open, self.deaths = [], 0, 0
        self.encode, self.ping = (
            SimpleNamespace(remote=lambda *a, run=run, **k: asyncio.create_task(run(*a, **k)))
            for run in (self._encode, self._ping)
        )

    async def _ping(self, model):
        await self.present.wait()
        return model == self.encoder.model

    async def _encode(self, images, model, pieces):
        self.calls.append(images)
        self.open += 1
        try:
            await self.present.wait()
            await self.idle.wait()
            if self.deaths:
                self.deaths -= 1
                raise RayActorError
            return await self.encoder.encode(images, model=model)
        except OtherModel as error:
            raise RayTaskError("encode", "", error) from None
        finally:
            self.open -= 1


class Rig:
    def __init__(self, engine, room, encoder_changes):
        config = engine.ranks.runners[0].config
        self.engine, self.pool = engine, Pool(replace(config, **encoder_changes), encoder_name(config))
        self.replica = Replica("r", "m", engine.scheduler, engine.tokenizer, LocalShards(engine), 0)
        self.remote = RemoteEncoder(self.pool, encoder_name(config), put=list)
        self.prefetcher = self.replica.prefetcher = Prefetcher(self.remote, room, 2, self.replica.observer.tally)
        self._counts = Counter()

    def start(self, chat, options=None, **changes):
        return asyncio.create_task(self._answer(replace(self.engine.request(chat, options or greedy(3)), **changes)))

    async def _answer(self, request):
        returned = await asyncio.wait_for(self.replica.generate(request, self.address, model="m", pieces=()), 60)
        return Completion(len(request.token_ids), [Output(*fields) for fields in returned])

    def count(self, name, label=""):
        for tally in (self.replica.observer.tally, self.pool.encoder.tally):
            self._counts.update(tally.take())
        return self._counts[name, label, -1]


@asynccontextmanager
async def rig_of(engine, room=32768, **encoder_changes):
    rig = Rig(engine, room, encoder_changes)
    rig.address = await relay.Receiver(lambda *_: None).listen("127.0.0.1")
    stepping = asyncio.create_task(rig.replica.run())
    yield rig
    await until(lambda: not (engine.scheduler.has_work or rig.pool.open))
    assert not stepping.done()
    stepping.cancel()
    assert rig.prefetcher.room.free == room
    assert not rig.prefetcher._fetches


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def with_rig(engine, scenario, **options):
    async def run():
        async with rig_of(engine, **options) as rig:
            return await scenario(rig)

    return asyncio.run(run())


def through_the_pool(engine, chats, options=None, **encoder_changes):
    """The shards' own encoder is taken away, so only the pool can have made the features."""
    for runner in engine.ranks.runners:
        runner.features.split = SimpleNamespace(device=runner.device, dtype=runner.dtype)

    async def scenario(rig):
        completions = await asyncio.gather(*(rig.start(chat, options) for chat in chats))
        assert rig.count(FALLBACKS) == 0
        return completions

    return with_rig(engine, scenario, **encoder_changes)


@pytest.fixture
def fresh(make_engine, monkeypatch):
    """An engine with empty caches, and a pool that is given up on quickly."""
    monkeypatch.setattr(remote_encoder, "PING_SECONDS", 0.05)
    return make_engine(cuda_graphs=(0,))


@pytest.mark.parametrize(("family", "num_shard"), list(zip(["tiny", *FAMILIES], cycle([3, 1, 2]))))
def test_images_and_video_agree_with_transformers(make_engine, references, family, num_shard):
    engine = make_engine(family, num_shard=num_shard, max_batch_prefill_tokens=45, cuda_graphs=(0,))
    chats = [CHATS["several images"], CHATS["text"], VIDEO]
    for completion, chat in zip(through_the_pool(engine, chats), chats, strict=True):
        assert_agrees(completion, chat, references(family))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_a_pdfs_answer_is_that_of_the_shards_to_the_last_bit(make_engine, dtype):
    chat = user(scanned(noise(56, 84)), "Read it.")
    [ours] = through_the_pool(make_engine(dtype=dtype), [chat])
    assert ours.outputs == make_engine(dtype=dtype).chat(chat, greedy(3)).outputs


def test_features_in_another_dtype_are_converted(make_engine, engine):
    pooled_engine, image = make_engine(), engine.request(user(A)).spans[0].image
    through_the_pool(pooled_engine, [user(A)], dtype="bfloat16")
    [exact] = engine.ranks.runners[0].features.split([image], engine.ranks.runners[0].kernels)
    held = pooled_engine.ranks.runners[0].features[image.key]
    assert held.dtype == torch.float32
    assert 0 < (held - exact).norm() < 0.05 * exact.norm()


def test_a_retrieval_models_vectors_are_the_same(tiny, tmp_path):
    plain = load(folder := retrieval.write_colqwen(tiny, tmp_path)[0])
    chat = late_interaction_chat(plain.spec.pooling, [A])
    [ours] = through_the_pool(load(folder), [chat], Options())
    np.testing.assert_allclose(pooled(plain.spec, ours.outputs[-1]), plain.pool([chat])[0], atol=1e-6)


def test_an_encoder_reads_only_the_vision_weights(engine, monkeypatch):
    names = []
    for method in ("read", "matrix"):
        real = getattr(Weights, method)
        monkeypatch.setattr(Weights, method, lambda s, name, *a, f=real, **k: names.append(name) or f(s, name, *a, **k))
    EncoderRunner(engine.ranks.runners[0].config, torch.device("cpu"))
    assert {name.partition(".")[0] for name in names} == {"visual"}


def test_an_image_is_fetched_once_for_all_choices_and_later_turns(fresh, reference):
    later = [*user(A, "What?"), {"role": "assistant", "content": "A cat."}, *user(B)]

    async def scenario(rig):
        await asyncio.gather(*(rig.start(user(A, "What?")) for _ in range(3)))
        assert_agrees(await rig.start(later), later, reference)
        await rig.start(user("Elsewhere:", A))
        assert [[image.key for image in call] for call in rig.pool.calls] == [
            [span.image.key] for span in fresh.request(later).spans
        ]

    with_rig(fresh, scenario)


def test_the_encoders_cache_is_bounded_and_kept_apart_by_salt(make_engine):
    engine = make_engine(prefix_caching=False, max_cached_image_tokens=0)
    room_for_a = engine.request(user(A)).spans[0].image.num_tokens

    async def scenario(rig):
        salted = replace(greedy(1), cache_salt="other")
        for image, options, hits in [(A, None, 0), (A, None, 1), (A, salted, 1), (A, None, 1), (A, None, 2)]:
            await rig.start(user(image), options)
            await rig.start(CHATS["text"])  # a step in which the shards drop the features
            assert rig.count(IMAGES, "cached") == hits
        assert (rig.count(IMAGES, "encoded"), rig.count(FALLBACKS)) == (3, 0)

    with_rig(engine, scenario, max_cached_image_tokens=room_for_a)


def test_text_is_answered_while_a_picture_waits_and_a_cancel_reaches_the_encoder(fresh, reference):
    async def scenario(rig):
        rig.pool.idle.clear()
        leaving, staying, alone = rig.start(user(A)), rig.start(user(A, "And?")), rig.start(user(B))
        assert_agrees(await rig.start(CHATS["text"]), CHATS["text"], reference)
        await asyncio.sleep(6 * remote_encoder.PING_SECONDS)  # a slow encoder that answers pings is waited for
        assert rig.pool.open == 2
        leaving.cancel()
        alone.cancel()
        await until(lambda: rig.pool.open == 1)
        rig.pool.idle.set()
        assert_agrees(await staying, user(A, "And?"), reference)
        assert (rig.count(IMAGES, "encoded"), rig.count(FALLBACKS)) == (1, 0)

    with_rig(fresh, scenario)


def test_a_cancel_in_any_turn_of_the_loop_leaves_nothing_behind(fresh):
    async def scenario(rig):
        await rig.start(CHATS["text"])
        for turns in range(25):
            call = rig.start(user(png(56, 56, turns)))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            assert rig.prefetcher.room.free == rig.prefetcher.room.size

    with_rig(fresh, scenario)


def test_a_request_over_the_limit_is_refused_before_it_is_encoded(fresh):
    async def scenario(rig):
        sampling = replace(fresh.request(user(A), greedy()).sampling, max_tokens=10**7, clip_max_tokens=False)
        with pytest.raises(ContextOverflow):
            await rig.start(user(A), sampling=sampling)
        assert not rig.pool.calls

    with_rig(fresh, scenario)


@pytest.mark.parametrize(("deaths", "fallbacks"), [(1, 0), (100, 1)])
def test_a_lost_call_is_tried_again_but_only_so_often(fresh, reference, deaths, fallbacks):
    async def scenario(rig):
        rig.pool.deaths = deaths
        assert_agrees(await rig.start(user(A)), user(A), reference)
        assert (len(rig.pool.calls), rig.count(FALLBACKS)) == (MAX_TRIES, fallbacks)

    with_rig(fresh, scenario)


def test_without_an_encoder_the_shards_encode_until_one_is_back(fresh, reference):
    async def scenario(rig):
        rig.pool.present.clear()
        for chat in (user(A), user(B)):
            assert_agrees(await rig.start(chat), chat, reference)
        assert (len(rig.pool.calls), rig.count(FALLBACKS)) == (1, 2)  # the second did not wait
        rig.pool.present.set()
        await until(lambda: rig.remote.up)
        await rig.start(user(png(56, 56)))
        assert (rig.count(IMAGES, "encoded"), rig.count(FALLBACKS)) == (1, 2)

    with_rig(fresh, scenario)


@pytest.mark.parametrize("change", [{"revision": "next"}, {"quantize": "int8"}])
def test_an_encoder_of_another_config_is_never_used(fresh, reference, change):
    async def scenario(rig):
        rig.pool.encoder.model = encoder_name(replace(fresh.ranks.runners[0].config, **change))
        assert_agrees(await rig.start(user(A)), user(A), reference)
        assert (rig.count(IMAGES, "encoded"), rig.count(FALLBACKS)) == (0, 1)
        assert not await rig.remote._answers()

    with_rig(fresh, scenario)


def test_adapters_and_suspects_stay_on_the_shards(make_engine, tiny, tmp_path):
    write_adapter(tiny, tmp_path, target_modules=["qkv"])
    make, options = partial(make_engine, lora_adapters=(f"a={tmp_path}",)), greedy(3, adapter_id="a")

    async def scenario(rig):
        assert_same(await rig.start(user(A), options), make().chat(user(A), options))
        await rig.start(user(B), alone=True)
        assert not rig.pool.calls

    with_rig(make(), scenario)


def test_features_stay_within_their_room_and_an_urgent_request_does_not_wait_for_it(fresh, reference, monkeypatch):
    monkeypatch.setattr(prefetch, "ENCODER_PASS_TOKENS", 8)
    many = user(*(png(56, 56, seed) for seed in range(9)))  # of 4 tokens each

    async def scenario(rig):
        rig.pool.idle.clear()
        large, small = rig.start(many), rig.start(user(png(56, 56, 10)))
        await until(lambda: rig.pool.open == 2)
        assert_agrees(await rig.start(user(A), priority=-1), user(A), reference)
        assert (len(rig.pool.calls), rig.prefetcher.room.free) == (2, 0)
        rig.pool.idle.set()
        assert_agrees(await large, many, reference)
        await small
        assert ([len(call) for call in rig.pool.calls], rig.count(FALLBACKS)) == ([2, 2, 2, 1, 1], 3)

    with_rig(fresh, scenario, room=28)


def test_preempted_requests_keep_their_answers(make_engine, reference):
    engine = make_engine(max_batch_total_tokens=208, max_cached_image_tokens=0, prefix_caching=False)
    chats = [user(A), user(B)]

    async def scenario(rig):
        return await asyncio.gather(*(rig.start(chat, greedy(80)) for chat in chats))

    for completion, chat in zip(with_rig(engine, scenario), chats, strict=True):
        assert_agrees(completion, chat, reference)
    assert engine.scheduler.preemptions


def test_encoders_get_their_own_gpus(tiny):
    settings = Settings(model_id=str(tiny), disaggregated_encoder=True, max_encoder_replicas=2, max_replicas=2)
    config = app.engine_config(settings, gpus=8)
    assert config.num_shard == 3
    scheduler = app.bind(settings, config)._bound_deployment.init_args[2]._bound_deployment
    assert scheduler.init_args[3]._bound_deployment.ray_actor_options["num_gpus"] == 1
    serve._check_encoder_gpus(settings, config, 8)
    with pytest.raises(SetupError, match=r"6 shard\(s\) and 2 encoder\(s\) need a GPU each, but 7"):
        serve._check_encoder_gpus(settings, config, 7)


def test_settings_that_would_do_nothing_are_refused(tiny):
    with pytest.raises(SetupError, match=r"--max-encoder-replicas is 2: .* without --disaggregated-encoder"):
        load_settings({"max_encoder_replicas": 2}, {}, {})
    with pytest.raises(SetupError, match="is for qwen2vl serve"):
        Job(Settings(model_id=str(tiny), disaggregated_encoder=True), task=None, output=None)
    with pytest.raises(SetupError, match="takes no images"):
        app.engine_config(Settings(model_id=str(tiny), disaggregated_encoder=True, language_model_only=True), gpus=0)
