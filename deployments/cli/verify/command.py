"""`qwen2vl verify` starts the real server, tries requests that often break one, and compares with transformers."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice

import httpx
import torch

from deployments.app import engine_config, visible_gpus
from deployments.cli.serve import check_hardware
from deployments.cli.server_process import Server, qwen2vl_serve
from deployments.cli.verify import chats
from deployments.cli.verify.judge import ANSWER_TOKENS, Row, ScoredAnswer, ask_engine, judge, table
from deployments.cli.verify.replay import NULLS, Client, hosting
from deployments.cli.verify.widened import plain_checkpoint
from deployments.settings import Settings
from deployments.settings.definition import as_flags
from deployments.telemetry.status import ShardStarted
from engine.config import EngineConfig, json_object
from engine.errors import DoesNotFit, RequestError, SetupError
from engine.kernels.dtypes import CACHE_DTYPES, select_dtype
from engine.local import Engine
from engine.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

KERNELS = "Kernels"
GRAPHS = "Fault 1: graphs at every batch size"
LONG = "Fault 2: a context past 32,768"
TWICE = "Fault 3: one image URL twice"
SHARDS = "Fault 4: more shards than KV heads"
EXCLAMATIONS = 'Fault 5: "!" beside images'
_ORDER = [KERNELS, *chats.AGREEMENT, GRAPHS, LONG, TWICE, SHARDS, EXCLAMATIONS]

_LONG_PROMPT, _LONG_CONTEXT, _OLD_WINDOW = 40_000, 40_960, 32_768


def verify(settings: Settings, long_context: bool) -> bool:
    """Prints the table, and returns True unless a check failed."""
    gpus = visible_gpus()
    config = engine_config(settings, gpus)
    if (task := config.read_spec().task) != "generate":
        raise SetupError(f"`verify` checks models that generate text, and this one has the task {task}.")
    check_hardware(config, gpus)
    one_replica = {"device": config.device, "num_shard": config.num_shard, "min_replicas": 1, "max_replicas": 1}
    # The reference writes its prompts without these.
    plain = {"json_output": False, "default_chat_template_kwargs": None}
    plain["allow_runtime_lora_updating"] = False  # it needs a key, which this server has not
    pinned = {"revision": config.revision, "lora_adapters": config.lora_adapters}
    settings = _for_the_checks(settings.model_copy(update=one_replica | plain | pinned), gpus, long_context)
    run = _Run(engine_config(settings, gpus), settings.max_images)

    with hosting(chats.WIDE) as host:
        size = run.config.max_batch_size
        room = {"max_batch_size": size, "max_concurrent_requests": size + 8}  # no check may meet a full queue
        flags = as_flags(settings.model_copy(update={"hostname": "127.0.0.1", "allowed_media_hosts": (host,), **room}))
        with qwen2vl_serve(*flags, variables={"API_KEY": ""}) as server:
            try:
                server.wait_until_healthy(seconds=float("inf"), echo=True)
            except RuntimeError as failure:
                raise SetupError(str(failure)) from None
            run.ask_server(server, f"http://{host}/picture.png", long_context)
    if SHARDS not in run.answers and SHARDS not in run.rows:
        run.ask_more_shards()

    # The reference runs only now, when the server has given its memory back.
    rows = run.judged()
    print(f"\n{table(rows)}\n")
    print("A gap is the distance from transformers' float32 log-probabilities: the largest in float32, else the mean.")
    return all(row.result != "FAIL" for row in rows)


def _for_the_checks(settings: Settings, gpus: int, long_context: bool) -> Settings:
    """Turns on what the checks need, wherever the user's flags leave the choice open."""
    if settings.cuda_graphs is None and settings.device == "cpu":
        settings = settings.model_copy(update={"cuda_graphs": (1, 2, 4, 8)})
    if long_context and not (settings.max_total_tokens or settings.max_input_tokens or settings.max_batch_total_tokens):
        longer = settings.model_copy(update={"max_total_tokens": _LONG_CONTEXT})
        try:
            check_hardware(engine_config(longer, gpus), gpus)
        except DoesNotFit:
            return settings
        return longer
    return settings


class _Run:
    """Each check ends up either with answers to judge, or with a row that says why there are none."""

    def __init__(self, config: EngineConfig, max_images: int = 64) -> None:
        self.config, self.spec = config, config.read_spec()
        # Graphs and shards can be checked with text, if the settings allow too few images.
        max_images *= not config.language_model_only
        self._batch = chats.BATCH if max_images else chats.AGREEMENT["Text"]
        self._sharded = chats.AGREEMENT["Several images" if max_images >= 3 else "Text"]
        self.answers: dict[str, list[ScoredAnswer]] = {}
        self.rows: dict[str, Row] = {}
        self.notes: dict[str, str] = {}

    def ask_server(self, server: Server, image_url: str, long_context: bool) -> None:
        config = self.config
        client = Client(server.url, Tokenizer.from_config(config), self.spec.text.vocab_size)
        longest = min(config.max_input_tokens or _LONG_CONTEXT, client.longest_request() - ANSWER_TOKENS)
        for check, group in (chats.AGREEMENT | {EXCLAMATIONS: chats.EXCLAMATIONS}).items():
            self._try(check, lambda: client.ask(group))  # noqa: B023 (called at once)
        # The longest answers live through every size of batch, so those are the ones to judge.
        batch = list(islice(cycle(self._batch), max(config.graph_sizes(), default=1)))
        self._try(GRAPHS, lambda: client.ask(batch, tokens=3 * ANSWER_TOKENS)[-3:])
        self._try(TWICE, lambda: client.ask([chats.ONE_IMAGE_TWICE], image_url, **NULLS))
        if config.num_shard > self.spec.text.num_kv_heads:
            self._try(SHARDS, lambda: client.ask(self._sharded))
            self.notes[SHARDS] = f"the server's {config.num_shard} shards"

        length = min(_LONG_PROMPT, longest - 100)  # with room for the template
        if not long_context:
            self.rows[LONG] = Row(LONG, "not run", "--skip-long-context")
        elif length <= _OLD_WINDOW:
            self.rows[LONG] = Row(LONG, "not run", f"memory or your flags limit a prompt to {longest} tokens")
        else:
            self._try(LONG, lambda: client.ask([chats.digits(length)]))
            self.notes[LONG] = f"a prompt of {length} digits"
        self._check_fallbacks(server)

    def ask_more_shards(self) -> None:
        """Runs in this process, on the same devices. Ranks that share a GPU communicate through gloo."""
        count = self.spec.text.num_kv_heads + 1
        config = replace(
            self.config,
            num_shard=count,
            cuda_graphs=(0,),
            max_input_tokens=None,
            max_total_tokens=2048,
            max_batch_total_tokens=4096,
            max_batch_prefill_tokens=512,
            max_batch_size=4,
        )

        def ask() -> list[ScoredAnswer]:
            with closing(Engine(config)) as engine:
                return ask_engine(engine, self._sharded)

        self._try(SHARDS, ask)
        self.notes[SHARDS] = f"{count} shards, without Ray"

    def judged(self) -> list[Row]:
        config = self.config
        logger.info("Running transformers on the same tokens.")
        dtype = select_dtype(config.dtype, torch.device(config.device))
        with plain_checkpoint(config, dtype) as folder:
            rows = judge(
                self.answers,
                folder,
                self.spec,
                dtype,
                config.device,
                CACHE_DTYPES.get(config.kv_cache_dtype),
                config.fp8_activations,
                hf_overrides=json_object(config.hf_overrides),
                chat_template=config.chat_template,
            )
        for row in rows:
            if row.check not in self.rows or row.result == "FAIL":
                self.rows[row.check] = replace(row, note=row.note or self.notes.get(row.check, ""))
        return [self.rows[check] for check in _ORDER]

    def _try(self, check: str, ask: Callable[[], list[ScoredAnswer]]) -> None:
        logger.info("%s", check)
        try:
            self.answers[check] = ask()
        except RequestError as limit:
            self.rows[check] = Row(check, "not run", str(limit))
        except DoesNotFit:
            self.rows[check] = Row(check, "not run", "these devices have too little memory for it")
        except (SetupError, RuntimeError, ValueError, httpx.HTTPError) as error:
            self.rows[check] = Row(check, "FAIL", str(error).partition("\n")[0])

    def _check_fallbacks(self, server: Server) -> None:
        shards, see_log = server.reported(ShardStarted), "the FALLBACK line in the server's log above has the cause"
        first = next(shard for shard in shards if shard.rank == 0)
        self.rows[KERNELS] = Row(KERNELS, "pass", first.kernels)
        if any(shard.kernel_fell_back for shard in shards):
            self.rows[KERNELS] = Row(KERNELS, "FAIL", f"a kernel failed its check: {see_log}")
        if any(shard.graph_fell_back for shard in shards):
            self.rows[GRAPHS] = Row(GRAPHS, "FAIL", f"a graph failed its check: {see_log}")
        elif not first.graph_sizes:
            self.rows.setdefault(GRAPHS, Row(GRAPHS, "not run", "graphs are off"))
        if any(shard.kernel_fell_back or shard.graph_fell_back for shard in shards):
            print(server.log)
        on_cpu = ", not captured on a CPU" if self.config.device == "cpu" else ""
        self.notes[GRAPHS] = f"sizes {first.graph_sizes or 'none'}{on_cpu}"
