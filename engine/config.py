"""`EngineConfig`: the choices that shape a running model, and the limits that follow from them."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any, Literal

from engine.checkpoint.families import read_spec, with_rope_scaling
from engine.checkpoint.files import Checkpoint, parse_adapters, pin_adapters, read_json
from engine.checkpoint.names import as_stored, has_mtp_head
from engine.checkpoint.overrides import processor_kwargs, with_generation_overrides, with_video_kwargs
from engine.checkpoint.pooling import TaskSetting
from engine.checkpoint.quant.config import with_flag
from engine.checkpoint.spec import ModelSpec, RopeScaling, TextSpec
from engine.errors import DoesNotFit, SetupError
from engine.types import SPECULATIVE_ROWS, Limits, pages_for

logger = logging.getLogger(__name__)

Device = Literal["cpu", "cuda"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
AttentionBackend = Literal["auto", "flash-attn", "torch-flash", "triton", "torch"]
Quantize = Literal["int8", "fp8", "bitsandbytes-nf4", "bitsandbytes-fp4", "awq", "gptq", "compressed-tensors"]
CacheDType = Literal["auto", "bfloat16", "fp8", "fp8_e4m3fn", "fp8_e5m2"]
RopeKind = Literal["yarn", "linear"]
SpeculativeMethod = Literal["auto", "ngram", "mtp"]

FLASH_PAGE_SIZE = 256  # FlashAttention takes only multiples of this


def json_object(text: str | None) -> dict[str, Any]:
    return json.loads(text or "{}")


@dataclass(frozen=True)
class EngineConfig:
    """Each field is the setting of the same name in docs/configuration.md."""

    model_id: str
    revision: str | None = None
    device: Device = "cpu"
    dtype: DType = "auto"
    num_shard: int = 1
    attention_backend: AttentionBackend = "auto"
    cuda_graphs: tuple[int, ...] | None = None
    cuda_memory_fraction: float = 1.0
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int = 4096
    max_batch_total_tokens: int | None = None
    max_batch_size: int = 128
    min_pixels: int | None = None
    max_pixels: int | None = None
    quantize: Quantize | None = None
    speculate: int = 0
    prefix_caching: bool = True
    max_cached_image_tokens: int = 16384
    kv_cache_dtype: CacheDType = "auto"
    lora_adapters: tuple[str, ...] = ()
    rope_scaling: RopeKind | None = None
    rope_factor: float | None = None
    fp8_activations: bool = False
    speculative_method: SpeculativeMethod = "auto"
    max_recurrent_states: int | None = None
    task: TaskSetting = "auto"
    # The next four are the text of a JSON object, so that a config stays hashable.
    hf_overrides: str | None = None
    mm_processor_kwargs: str | None = None
    override_generation_config: str | None = None
    default_chat_template_kwargs: str | None = None
    chat_template: str | None = None  # its text
    language_model_only: bool = False
    allow_runtime_lora_updating: bool = False
    max_loras: int = 2
    max_lora_rank: int = 16

    def __post_init__(self) -> None:
        required = self.required_length
        if self.fp8_activations and self.device == "cpu":
            raise SetupError("--fp8-activations is for GPUs. On a CPU, --quantize int8 rounds activations.")
        if min(self.max_loras, self.max_lora_rank) < 1:
            raise SetupError("--max-loras and --max-lora-rank must be at least 1.")
        if self.speculative_method != "auto" and not self.speculate:
            raise SetupError("--speculative-method needs --speculate, which says how many tokens to draft.")
        if self.max_input_tokens and self.max_total_tokens and self.max_input_tokens >= self.max_total_tokens:
            raise SetupError(
                f"--max-input-tokens ({self.max_input_tokens}) must be less than "
                f"--max-total-tokens ({self.max_total_tokens}), to leave room for an answer."
            )
        if self.max_batch_total_tokens and self.max_batch_total_tokens < required:
            raise SetupError(
                f"--max-batch-total-tokens ({self.max_batch_total_tokens}) is the size of the KV cache, "
                f"and must hold one request of {required} tokens."
            )

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model_id, self.revision)

    def pinned(self) -> "EngineConfig":
        """Returns it with the model and the adapters at their commits of now, so that every process reads the same."""
        return replace(self, revision=self.checkpoint.pinned().revision, lora_adapters=pin_adapters(self.lora_adapters))

    @property
    def lora_slots(self) -> int:
        """How many of the adapters that are loaded while serving a rank has memory for."""
        return self.max_loras if self.allow_runtime_lora_updating else 0

    @property
    def may_use_native_kernels(self) -> bool:
        return self.device == "cpu" and self.dtype in ("auto", "float32") and self.attention_backend != "torch"

    @property
    def required_length(self) -> int:
        """The request length that the user asked for. A cache that cannot hold it is an error."""
        return self.max_total_tokens or (self.max_input_tokens or 1) + 1

    @property
    def page_size(self) -> int:
        """Small pages waste less, and let the prefix cache match more. Falling back to FlashAttention overrides it."""
        if self.attention_backend in ("flash-attn", "torch-flash"):
            return FLASH_PAGE_SIZE
        return 16 if self.device == "cpu" else 64

    def least_length(self, spec: ModelSpec) -> int:
        """The shortest context worth starting with: the one asked for, or else a few pages of text and an image."""
        asked = self.max_total_tokens or self.max_input_tokens
        return self.required_length if asked else min(self.wanted_length(spec), 2048)

    def wanted_length(self, spec: ModelSpec) -> int:
        """The longest request to serve, memory permitting."""
        length = self.max_total_tokens or max(spec.text.trained_length, self.required_length)
        return min(length, self.max_batch_total_tokens or length)

    def wanted_states(self, spec: ModelSpec) -> int:
        """The size of the pool of recurrent states, memory permitting."""
        if not spec.text.linear_attention:
            return 0
        spare = max(self.max_batch_size, SPECULATIVE_ROWS) if self._wants_spare_states else 0
        return self.max_recurrent_states or self.max_batch_size + spare

    def batch_size_with(self, num_states: int) -> int:
        """Each running request needs a state. A quarter of them are kept for snapshots and drafts."""
        if not num_states:
            return self.max_batch_size
        return min(self.max_batch_size, num_states - num_states // 4 * self._wants_spare_states)

    @property
    def _wants_spare_states(self) -> bool:
        return self.prefix_caching or self.speculate > 0

    def read_spec(self) -> ModelSpec:
        """The checkpoint's spec, as this config changes it."""
        for_images, for_videos = processor_kwargs(json_object(self.mm_processor_kwargs))
        for name, value in for_images.items():
            if getattr(self, name) not in (None, value):
                raise SetupError(
                    f"--mm-processor-kwargs contradicts --{name.replace('_', '-')}. Give only one of them."
                )
        least, most = for_images.get("min_pixels", self.min_pixels), for_images.get("max_pixels", self.max_pixels)
        both = (least, most) if least and most else None
        if both and both[0] > both[1]:
            raise SetupError(f"--min-pixels ({both[0]}) must not exceed --max-pixels ({both[1]}).")
        folder, adapters = self.checkpoint.metadata_folder(), parse_adapters(self.lora_adapters)
        overrides = json_object(self.hf_overrides)
        spec = read_spec(folder, both, overrides, self.task, self.checkpoint.tensor_names, self.chat_template)
        if spec.pooling and self.speculate:
            raise SetupError(f"--speculate is for generating text, but this model's task is {spec.task}.")
        if spec.text.tied_embeddings or spec.quantization:  # only then can the tensor names change the spec
            spec = as_stored(spec, self.checkpoint.tensor_names())
        if (folder / "adapter_config.json").exists() and self.model_id not in (a.model_id for a in adapters.values()):
            raise SetupError(
                f"{self.model_id} holds both a model and an adapter_config.json, so it is unclear whether the adapter "
                f"is already merged. Remove that file, or add --lora-adapters NAME={self.model_id} to serve the "
                "model both with and without the adapter."
            )
        # If only one pixel limit is given, the checkpoint's other limit moves so that min <= max still holds.
        max_pixels = most or max(spec.vision.max_pixels, least or 0)
        min_pixels = least or min(spec.vision.min_pixels, max_pixels)
        vision = replace(with_video_kwargs(spec.vision, for_videos), min_pixels=min_pixels, max_pixels=max_pixels)
        quantization = with_flag(spec.quantization, self.quantize)
        if self.fp8_activations and not (quantization and quantization.name == "fp8" and not quantization.group_size):
            raise SetupError(
                "--fp8-activations needs FP8 weights with a scale for each row or tensor, such as --quantize fp8 makes."
            )
        return replace(
            spec,
            text=replace(self._with_rope_scaling(spec.text), mtp_head=self._uses_mtp_head()),
            vision=vision.within(self.max_pixels) if self.max_pixels else vision,
            quantization=quantization,
            adapters=tuple(adapters),
            generation=with_generation_overrides(spec.generation, json_object(self.override_generation_config)),
            language_model_only=self.language_model_only,
        )

    def cache_itemsize(self, activations: int) -> int:
        return min(activations, {"auto": activations, "bfloat16": 2}.get(self.kv_cache_dtype, 1))

    def _uses_mtp_head(self) -> bool:
        if not self.speculate or self.speculative_method == "ngram":
            return False
        found = has_mtp_head(
            self.checkpoint.tensor_names(), read_json(self.checkpoint.metadata_folder() / "config.json")
        )
        if self.speculative_method == "mtp" and not found:
            raise SetupError(
                f"--speculative-method is mtp, but the files of {self.model_id} hold no MTP head of one layer. "
                "Fine-tunes often lose it. Leave the flag out to draft from n-grams."
            )
        return found

    def _with_rope_scaling(self, text: TextSpec) -> TextSpec:
        """Apply --rope-scaling and --rope-factor. Either alone overrides that part of the checkpoint's scaling."""
        own = text.rope_scaling
        if not self.rope_scaling and (self.rope_factor is None or (self.rope_factor == 1 and not own)):
            return text
        kind, factor = self.rope_scaling or (own and own.kind), self.rope_factor or (own and own.factor)
        if not (kind and factor):
            raise SetupError("--rope-scaling and --rope-factor go together, as in --rope-scaling yarn --rope-factor 4.")
        if not own:
            return with_rope_scaling(text, RopeScaling(kind, factor, text.trained_length))
        return with_rope_scaling(
            replace(text, trained_length=own.original_length), replace(own, kind=kind, factor=factor)
        )

    def graph_sizes(self) -> list[int]:
        """The batch sizes that get a decode graph. A batch, drafts included, is padded to the next size up."""
        most = max(self.max_batch_size, min(SPECULATIVE_ROWS, self.max_batch_size * (1 + self.speculate)))
        if self.cuda_graphs is not None:
            sizes = [size for size in self.cuda_graphs if size]
        elif self.device == "cuda":
            sizes = [1, 2, 4, *range(8, 64, 8), *range(64, most + 32, 32)]
        else:
            sizes = [1, 2, 4] if self.num_shard == 1 else []  # padding is free only while memory-bound
        return sorted({min(size, most) for size in sizes})

    def warm_up_limits(self, page_size: int, spec: ModelSpec) -> Limits:
        """The limits for dummy runs, which use only the scratch page and keep no state."""
        tokens, states = self.max_batch_prefill_tokens, min(1, self.wanted_states(spec))
        return Limits(tokens, tokens, tokens, self.max_batch_size, 0, page_size, num_states=states)

    def limits(
        self, spec: ModelSpec, cache_tokens: int, page_size: int | None = None, num_states: int | None = None
    ) -> Limits:
        """The limits that hold when there is room for `cache_tokens` of KV cache, and for `num_states`."""
        page_size, num_states = page_size or self.page_size, num_states or self.wanted_states(spec)
        if cache_tokens < self.least_length(spec):
            raise DoesNotFit(
                f"After the weights and the largest step, memory is left for {cache_tokens} tokens of KV cache, "
                f"which is too little for a request of {self.least_length(spec)}. Lower --max-total-tokens, "
                "--max-pixels or --max-batch-prefill-tokens, or give the model more memory."
            )
        total = min(self.wanted_length(spec), cache_tokens)
        return Limits(
            max_input_tokens=self.max_input_tokens or total - 1,
            max_total_tokens=total,
            max_batch_prefill_tokens=self.max_batch_prefill_tokens,
            max_batch_size=self.batch_size_with(num_states),
            num_pages=pages_for(min(cache_tokens, self.max_batch_total_tokens or cache_tokens), page_size),
            page_size=page_size,
            prefix_caching=self.prefix_caching,
            max_cached_image_tokens=self.max_cached_image_tokens,
            speculate=self.speculate,
            num_states=num_states,
            mtp_head=spec.text.mtp_head,
            task=spec.task,
            lora_slots=self.lora_slots,
        )

    def warn_about(self, limits: Limits, spec: ModelSpec) -> None:
        total, cache_tokens = limits.max_total_tokens, limits.num_pages * limits.page_size
        if self.kv_cache_dtype.startswith("fp8") and not spec.text.qk_norm:
            logger.warning(
                "An 8-bit KV cache is reported to ruin the answers of models that do not normalize their keys, as this "
                "one does not. Compare its answers with and without --kv-cache-dtype."
            )
        if unapplied := spec.generation.unapplied:
            logger.warning(
                "The checkpoint's generation settings have %s, which this server does not apply. Its answers may "
                "differ from those of transformers' generate.",
                ", ".join(unapplied),
            )
        if self.chat_template and spec.pooling:
            logger.warning(
                "--chat-template does not change a plain request for vectors or scores, which gets the prompt of the "
                "model's own code."
            )
        if scaling := spec.text.rope_scaling:
            logger.info(
                "Rotary scaling: %s, %g times %d tokens.", scaling.kind, scaling.factor, scaling.original_length
            )
        if total > spec.text.trained_length:
            logger.warning(
                "--max-total-tokens %d is past the trained length of %d. Longer requests are served, "
                "but their answers may be worse.",
                total,
                spec.text.trained_length,
            )
        if total < self.wanted_length(spec):
            logger.warning("Memory limits a request to %d tokens, of the model's %d.", total, self.wanted_length(spec))
        if limits.max_batch_size < self.max_batch_size:
            logger.warning(
                "Only %d requests run at once, not %d, as there are %d recurrent states (--max-recurrent-states).",
                *(limits.max_batch_size, self.max_batch_size, limits.num_states),
            )
        if cache_tokens < (self.max_batch_total_tokens or 0):
            logger.warning("Memory limits the KV cache to %d tokens, below --max-batch-total-tokens.", cache_tokens)
