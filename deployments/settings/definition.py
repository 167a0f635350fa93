"""The one settings model behind flags, environment variables and YAML."""

import math
import os
from dataclasses import fields
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from deployments.settings.types import (
    Adapters,
    Bytes,
    BytesOrZero,
    Count,
    CountOrZero,
    Folder,
    JsonObject,
    Names,
    Number,
    Seconds,
    Template,
    Words,
    absolute,
    as_list,
    is_word,
    number_as_text,
)
from engine.checkpoint.files import parse_adapters
from engine.checkpoint.pooling import TaskSetting
from engine.config import (
    AttentionBackend,
    CacheDType,
    Device,
    DType,
    EngineConfig,
    Quantize,
    RopeKind,
    SpeculativeMethod,
)

REQUEST_OVERHEAD_BYTES = 2**18  # what an open request costs an ingress, besides its content
_DEFAULT_BATCH_SIZE = 128


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,  # it may be the key
    )

    model_id: str = Field("Qwen/Qwen2-VL-2B-Instruct", min_length=1)
    """A Hugging Face Hub id, or a checkpoint's folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    served_model_name: Names = ()
    """The names by which clients know the model, such as a b or a,b. Replies give the first. Default: --model-id."""
    task: TaskSetting = "auto"
    """generate, embed, rerank or token-embed. auto is generate, unless the checkpoint's config says otherwise."""
    language_model_only: bool = False
    """Leave the vision encoder out, and refuse images and videos."""
    chat_template: Template | None = None
    """A Jinja template to use in place of the checkpoint's, as a file or as text."""
    default_chat_template_kwargs: JsonObject | None = None
    """The template's variables where a request sets none, as JSON such as {"enable_thinking": false}."""
    hf_overrides: JsonObject | None = None
    """JSON to merge into the checkpoint's config.json."""
    override_generation_config: JsonObject | None = None
    """Sampling defaults in place of the checkpoint's, as JSON such as {"temperature": 0.7}."""
    hostname: str = "127.0.0.1"
    """The address to listen on; 0.0.0.0 for every interface, or :: for IPv6 as well."""
    port: Annotated[Count, Field(le=65535)] = 3000
    """The port to listen on."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """auto, cuda or cpu. auto uses GPUs if there are any."""
    dtype: DType = "auto"
    """auto, bfloat16, float16 or float32. auto is 16 bits on a GPU, and float32 activations on a CPU."""
    quantize: Quantize | None = None
    """bitsandbytes-nf4, bitsandbytes-fp4, fp8 or int8 (on a CPU), to round the weights as they load."""
    kv_cache_dtype: CacheDType = "auto"
    """auto, fp8_e4m3fn (or fp8), fp8_e5m2, or bfloat16 where auto is float32."""
    fp8_activations: bool = False
    """Round activations to FP8 too in large steps, for FP8 tensor cores. It is less exact."""
    lora_adapters: Adapters = ()
    """Adapters that requests may name, as NAME=PATH,... A path is a folder, or a Hub id with an optional @REVISION."""
    allow_runtime_lora_updating: bool = False
    """Load and unload adapters while serving, through the API. It needs --api-key."""
    allowed_lora_path: Folder | None = None
    """A folder, on every ingress's node, from which those may be loaded. Default: none, which leaves the Hub."""
    lora_store: Folder | None = None
    """A folder that every node shares, which keeps those across updates. Default on one machine: a temporary one."""
    max_loras: Count = 2
    """How many of those a replica runs at once. Requests for another wait their turn."""
    max_lora_rank: Count = 16
    """The highest rank that those may have."""
    rope_scaling: RopeKind | None = None
    """yarn or linear, for contexts past the trained length. Default: the checkpoint's."""
    rope_factor: Annotated[Number, Field(ge=1)] | None = None
    """How many times that length. Default: the checkpoint's."""
    num_shard: Count | None = None
    """How many shards the model is split over. Default: the visible GPUs over --max-replicas, or one CPU shard."""
    cpus_per_shard: float | None = Field(None, gt=0)
    """CPUs that each shard reserves from Ray, and its thread count. Default: a share of the host's cores."""
    attention_backend: AttentionBackend = "auto"
    """auto, flash-attn, torch-flash, triton or torch. A named one must pass its start-up check."""
    cuda_graphs: Annotated[tuple[CountOrZero, ...], BeforeValidator(as_list)] | None = None
    """Decode batch sizes to capture, such as 1,2,4; 0 for none. Default: up to the largest batch, or 4 on a CPU."""
    cuda_memory_fraction: float = Field(1.0, gt=0, le=1)
    """The share of each GPU's memory that may be used."""
    max_input_tokens: Count | None = None
    """The longest prompt, images included. Default: the total minus one."""
    max_total_tokens: Annotated[Count, Field(ge=2)] | None = None
    """The longest prompt and answer together. Default: the model's trained length, memory permitting."""
    max_batch_prefill_tokens: Count = 4096
    """Prompt tokens computed per step. Longer prompts and larger images take several steps."""
    max_batch_total_tokens: Count | None = None
    """The size of the KV cache, in tokens. Default: from memory."""
    max_batch_size: Count | None = None
    """Requests that run at once. Default: 128, or --max-concurrent-requests up to 256."""
    max_concurrent_requests: Count | None = None
    """Requests running or waiting, for each of --max-replicas. One more gets a 429. Default: as memory allows."""
    speculate: Annotated[CountOrZero, Field(le=16)] = 0
    """Tokens to guess and then check in each step. Answers stay the same."""
    speculative_method: SpeculativeMethod = "auto"
    """Where the guesses come from: mtp, the checkpoint's own draft head, or ngram. auto prefers mtp."""
    prefix_caching: bool = True
    """Keep the KV pages of earlier requests, for prompts that begin the same way."""
    max_recurrent_states: Count | None = None
    """Qwen3.5 and later: states for running requests, drafts and snapshots. Default: as memory allows."""
    max_cached_image_tokens: CountOrZero = 16384
    """Tokens of encoded images that each shard keeps for later requests."""
    max_cached_pixel_bytes: BytesOrZero = 256 * 2**20
    """Decoded images that each ingress keeps for later requests."""
    min_pixels: Count | None = None
    """Smaller images are enlarged to this area. Default: the checkpoint's."""
    max_pixels: Count | None = None
    """Larger images shrink to this area. A token is 784 pixels (1,024 in Qwen3-VL). Default: the checkpoint's."""
    mm_processor_kwargs: JsonObject | None = None
    """Sizes and frame counts in place of those of the checkpoint's image and video processors, as JSON."""
    allowed_media_hosts: Words = ()
    """Hosts, each a name or an address with an optional port, that may serve images from private addresses."""
    trust_remote_code: bool = False
    """Accepted for TGI's sake. No code from a checkpoint is ever run."""
    api_key: Annotated[SecretStr, BeforeValidator(number_as_text)] | None = None
    """A key that clients must send as a bearer token. Probes, metrics and pages need none."""
    cors_allow_origin: Words = ()
    """Origins whose pages may call the API, or *."""
    allowed_local_media_path: Folder | None = None
    """A folder, on every ingress's node, from which file: URLs may be read."""
    fast_image_decoding: bool = False
    """Shrink a large JPEG while decoding it. This is faster, but changes its pixels a little."""
    video_fps: Annotated[Number, Field(gt=0)] | None = None
    """Frames taken from each second of a video, unless the request says otherwise. Default: the checkpoint's, or 2."""
    payload_limit: Bytes = 64 * 2**20
    """The largest body, in bytes."""
    max_json_values: Count = 2**19
    """Objects, lists, strings and numbers in one body. They are counted before it is parsed."""
    max_messages: Count = 2**14
    """Messages in one chat."""
    max_content_parts: Count = 2**15
    """Content parts and past tool calls in one chat, over all its messages."""
    max_tools: CountOrZero = 1024
    """Tools in one chat."""
    max_images: CountOrZero = 64
    """Images in one request. Each page that is read from a PDF or a TIFF is one."""
    max_file_pixels: Count = 256_000_000
    """Pixels in one image file, or in one frame of a video."""
    max_videos: CountOrZero = 4
    """Videos in one request."""
    max_video_frames: Annotated[Count, Field(ge=2)] = 768
    """Frames taken from one video."""
    max_video_seconds: Count = 3600
    """The length of a video file."""
    max_download_bytes: Bytes = 128 * 2**20
    """What the URLs of one request may bring, together."""
    max_download_seconds: Annotated[Seconds, Field(gt=0)] = 30
    """The time that they may take."""
    max_decoding_bytes: Bytes = 2 * 2**30
    """Memory for decoding images and video, shared by the requests of one ingress. Others wait their turn."""
    max_decoding_seconds: Annotated[Seconds, Field(gt=0)] = 120
    """The time to decode one video."""
    max_render_seconds: Annotated[Seconds, Field(gt=0)] = 20
    """The time to open a PDF, or to render one of its pages."""
    max_render_bytes: Bytes = 2**30
    """Memory for each process that renders PDFs, besides the files and the page's pixels."""
    max_render_processes: Annotated[Count, Field(le=8)] = 8
    """The most such processes for one ingress. There are no more than its host has cores, or two if that is more."""
    max_held_bytes: Bytes = 4 * 2**30
    """Memory that the open requests of one ingress may hold together. A request that does not fit gets a 429."""
    max_schema_bytes: Bytes = 2**16
    """The size of a request's JSON schema, regex or list of choices, or of all its strict tools."""
    max_schema_depth: Count = 64
    """How deeply the JSON of a schema may nest."""
    max_stop_sequences: CountOrZero = 32
    """Stop strings in one request."""
    max_stop_length: Count = 1024
    """Characters in one of them."""
    max_best_of: Count = 16
    """The largest n or best_of."""
    max_client_batch_size: Count = 32
    """Answers to one request to /v1/completions: its prompts times n."""
    max_retrieval_inputs: Count = 2048
    """The most inputs or documents in one request for embeddings or scores."""
    min_replicas: CountOrZero = 1
    """The fewest copies of the model. With 0, the first request waits for one to load."""
    max_replicas: Count | None = None
    """The most copies of the model. Default: the minimum, and at least 1."""
    min_ingress_replicas: Count = 1
    """The fewest copies of the ingress, which fetches and prepares images."""
    max_ingress_replicas: Count | None = None
    """The most copies of the ingress. Default: one for every four of --max-replicas."""
    disaggregated_encoder: bool = False
    """Run the vision encoder in a pool of its own, so that encoding a picture does not stall other requests."""
    min_encoder_replicas: CountOrZero = 1
    """The fewest encoders in that pool. Each takes a GPU. While none is up, the shards encode."""
    max_encoder_replicas: Count | None = None
    """The most encoders in that pool. Default: the minimum, and at least 1."""
    max_prefetched_image_tokens: Count = 32768
    """Tokens of that pool's features that each model replica may hold for prompts that have yet to run."""
    autoscaling_policy: Literal["load", "requests"] = "load"
    """load scales on measured work, and requests is Ray's policy, which counts requests."""
    target_first_token_seconds: Annotated[Seconds, Field(gt=0)] = 3.0
    """The time to first token that the load policy aims for."""
    target_ongoing_requests: Annotated[Number, Field(gt=0)] = 16
    """The requests on each replica that the requests policy aims for."""
    scale_down_delay: Seconds | None = None
    """Seconds for which a replica must be spare before it is stopped. Default: from the model's load time."""
    previous_server_url: Annotated[str, Field(pattern="^https?://[^@]+$")] | None = None
    """The server that this one replaces. This one starts with as many replicas as that has, within its own limits."""
    request_router: Literal["prefix", "ray"] = "prefix"
    """prefix prefers the replica that has seen a prompt's start and its images, and ray is Ray's default router."""
    replica_wait_timeout: Annotated[Seconds, Field(gt=0)] = 600
    """Seconds for which a request waits while there is no model replica, before it gets a 503."""
    step_timeout: Annotated[Seconds, Field(ge=3)] | None = None
    """Seconds without progress after which a replica is replaced. Default: 60 on GPUs, 600 on a CPU."""
    graceful_termination_timeout: Seconds = 90
    """Seconds that open requests get to finish when a replica or the server stops."""
    json_output: bool = False
    """Write the log as one JSON object a line."""
    otlp_endpoint: str | None = None
    """An OpenTelemetry collector's gRPC address, such as http://localhost:4317, to send traces to."""
    otlp_service_name: str = "qwen2vl-serve"
    """The service's name in those traces."""

    @property
    def replicas(self) -> tuple[int, int]:
        """The fewest and the most copies of the model."""
        return self.min_replicas, self.max_replicas or max(1, self.min_replicas)

    @property
    def ingress_replicas(self) -> tuple[int, int]:
        fewest = self.min_ingress_replicas
        return fewest, self.max_ingress_replicas or max(fewest, math.ceil(self.replicas[1] / 4))

    @property
    def encoder_replicas(self) -> tuple[int, int]:
        if not self.disaggregated_encoder:
            return 0, 0
        return self.min_encoder_replicas, self.max_encoder_replicas or max(1, self.min_encoder_replicas)

    @property
    def requests_per_ingress(self) -> int:
        """How many requests may be open. Without --max-concurrent-requests, as many empty ones as memory holds."""
        if self.max_concurrent_requests is None:
            return max(1, self.max_held_bytes // REQUEST_OVERHEAD_BYTES)
        return self.max_concurrent_requests * self.replicas_per_ingress

    @property
    def max_open_requests(self) -> int:
        """How many requests the whole service may have open when it runs the most replicas."""
        if self.max_concurrent_requests is None:
            return self.requests_per_ingress * self.ingress_replicas[1]
        return self.max_concurrent_requests * self.replicas[1]

    @property
    def replicas_per_ingress(self) -> int:
        """How many model replicas there are for each ingress, when both are at their maximum."""
        return math.ceil(self.replicas[1] / self.ingress_replicas[1])

    @property
    def batch_size(self) -> int:
        return self.max_batch_size or min(self.max_concurrent_requests or _DEFAULT_BATCH_SIZE, 256)

    @property
    def requests_per_replica(self) -> int:
        """How many requests go on to a replica.

        That is a batch, and enough more to refill it and to show the autoscaler a queue.
        """
        return max(self.batch_size, _DEFAULT_BATCH_SIZE) + 32

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model_id,)

    def stuck_after(self, config: EngineConfig) -> float:
        return self.step_timeout or (60 if config.device == "cuda" else 600)

    @field_validator("min_encoder_replicas", "max_encoder_replicas", "max_prefetched_image_tokens")
    @classmethod
    def _only_with_the_pool(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value != cls.model_fields[str(info.field_name)].default and info.data.get("disaggregated_encoder") is False:
            raise ValueError("it has no effect without --disaggregated-encoder")
        return value

    @field_validator("max_replicas", "max_ingress_replicas", "max_encoder_replicas")
    @classmethod
    def _not_below_the_minimum(cls, most: int | None, info: ValidationInfo) -> int | None:
        name = str(info.field_name).replace("max_", "min_")
        if most is not None and most < info.data.get(name, 0):
            raise ValueError(f"should be at least {flag_name(name)}, which is {info.data[name]}")
        return most

    @field_validator("*", mode="before")
    @classmethod
    def _default_by_name(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        is_default = is_word(value, "auto") or (name == "quantize" and is_word(value, "none"))
        return None if is_default and _may_be_auto(name) else value

    @field_validator("hostname")
    @classmethod
    def _without_brackets(cls, hostname: str) -> str:
        """A URL puts an IPv6 address in brackets, so users may type them here too."""
        return hostname.removeprefix("[").removesuffix("]")

    @field_validator("lora_adapters")
    @classmethod
    def _not_named_as_the_model(cls, adapters: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        names = info.data.get("served_model_name")
        if names and (shared := [name for name in parse_adapters(adapters) if name in names]):
            raise ValueError(f"the adapter {shared[0]!r} needs another name, since --served-model-name has that one")
        return adapters

    @field_validator("otlp_endpoint")
    @classmethod
    def _without_credentials(cls, endpoint: str | None) -> str | None:
        if endpoint and "@" in endpoint:  # the exporter would log them at each failure
            raise ValueError("gRPC takes no credentials in an address, so give them in OTEL_EXPORTER_OTLP_HEADERS")
        return endpoint

    @field_validator("model_id")
    @classmethod
    def _absolute_if_a_folder(cls, model_id: str) -> str:
        path = os.path.expanduser(model_id)
        return absolute(path) if os.path.exists(path) else path


def _takes_text(annotation: Any) -> bool:
    return annotation in (str, SecretStr) or any(map(_takes_text, get_args(annotation)))


JSON_SETTINGS = frozenset(
    name for name, field in Settings.model_fields.items() if field.annotation == JsonObject | None
)
TEXT_SETTINGS = (
    frozenset(name for name, field in Settings.model_fields.items() if _takes_text(field.annotation)) - JSON_SETTINGS
)


def _may_be_auto(name: str) -> bool:
    """Whether `auto` means the default for this setting. In a key or a revision, it is an ordinary value."""
    return Settings.model_fields[name].default is None and name not in TEXT_SETTINGS


def to_engine_config(settings: Settings, device: Device, num_shard: int) -> EngineConfig:
    given = settings.model_dump(include={field.name for field in fields(EngineConfig)})
    given.update(device=device, num_shard=num_shard, max_batch_size=settings.batch_size)
    given["language_model_only"] |= settings.max_images == settings.max_videos == 0
    return EngineConfig(**given)


def as_flags(settings: Settings) -> list[str]:
    """Returns flags that give these settings. The key is left out, since others can read a command line."""
    # Defaults are spelled out where possible. Otherwise a variable that a flag had overridden would apply again.
    values = {name: "auto" for name in Settings.model_fields if _may_be_auto(name)}
    values |= settings.model_dump(exclude_none=True, exclude={"api_key"})
    values["lora_adapters"] = values["lora_adapters"] or "none"
    texts = {name: ",".join(map(str, v)) if isinstance(v, tuple) else str(v) for name, v in values.items()}
    return [f"{flag_name(name)}={text}" for name, text in texts.items()]


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")
