"""The layers that a checkpoint must hold, under their published names, and how ranks divide each."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from engine.checkpoint.spec import Experts, LinearAttention, ModelSpec, TextSpec, VisionSpec
from engine.errors import SetupError

TensorShapes = dict[str, tuple[int, ...]]

EMBEDDING, OUTPUT_HEAD, PATCHES = "model.embed_tokens", "lm_head", "visual.patch_embed.proj"
VISION = "visual."  # how the names of the vision encoder's layers begin
MTP = "mtp"  # the module that holds the multi-token prediction head


class LayerLayout(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of its weight
    bias: bool = False
    kind: Literal["matrix", "exact", "table"] = "table"  # an exact matrix is never quantized at load
    share: str | None = None  # the field of `Slice` that gives a rank's part of dimension `cut`
    cut: int = 0
    copies: int = 1  # for experts, whose numbers replace the {} in the name
    float32: bool = False  # whether a table is kept in float32, whatever the model's dtype
    suffix: str = ".weight"  # what follows the layer's name in its tensor's


def published_name(stored: str) -> str:
    """Newer transformers nest both towers under `model.`, and ColQwen2 nests the whole model under `vlm.`."""
    stored = stored.removeprefix("vlm.")
    renamed = {"model.visual.": "visual.", "model.language_model.": "model.", "language_model.": "model."}
    for nested, published in renamed.items():
        if stored.startswith(nested):
            return published + stored.removeprefix(nested)
    return stored


def is_left_out(stored: str, spec: ModelSpec) -> bool:
    """Whether this tensor or layer belongs to a vision encoder that is not loaded."""
    return spec.language_model_only and published_name(stored).startswith(VISION)


def layers(spec: ModelSpec) -> Iterator[LayerLayout]:
    if not spec.language_model_only:
        yield from _vision(spec.vision, spec.text.hidden_size)
    yield from _text(spec.text)
    if (pooling := spec.pooling) and pooling.projection:
        shape = (pooling.projection_size, spec.text.hidden_size)
        yield LayerLayout(pooling.projection, shape, pooling.projection_bias, "exact")


def adaptable_layers(spec: ModelSpec) -> dict[str, LayerLayout]:
    """The layers that a LoRA adapter may change, by name. Routed experts, whose names hold a {}, are not among them."""
    matrices = (layer for layer in layers(spec) if layer.kind != "table" and "{}" not in layer.name)
    return {layer.name: layer for layer in matrices if layer.name not in (EMBEDDING, OUTPUT_HEAD)}


def expected_shapes(spec: ModelSpec) -> TensorShapes:
    shapes: TensorShapes = {}
    for layer in layers(spec):
        for name in map(layer.name.format, range(layer.copies)):
            shapes[name + layer.suffix] = layer.shape
            if layer.bias:
                shapes[f"{name}.bias"] = layer.shape[:1]
    return shapes


def _pair(
    ups: dict[str, int], down: str, width: int, channels: int, out: int, share: str, bias: bool, copies: int = 1
) -> Iterator[LayerLayout]:
    """Yield the column-parallel layers `ups`, given as name to rows, and the row-parallel layer that reads them."""
    for name, rows in ups.items():
        yield LayerLayout(name, (rows, width), bias, "matrix", share, 0, copies)
    yield LayerLayout(down, (out, channels), bias, "matrix", share, 1, copies)


def _vision(spec: VisionSpec, out: int) -> Iterator[LayerLayout]:
    width, names, mlp, merged = spec.hidden_size, spec.names, spec.mlp_size, spec.merged_size
    yield LayerLayout(PATCHES, (width, 3, spec.temporal_patch_size, *[spec.patch_size] * 2), spec.patch_bias, "exact")
    if spec.position_table_side:
        yield LayerLayout("visual.pos_embed", (spec.position_table_side**2, width))
    for block in (f"visual.blocks.{i}" for i in range(spec.num_layers)):
        yield from (LayerLayout(f"{block}.{norm}", (width,), not spec.rms_norm) for norm in ("norm1", "norm2"))
        yield from _pair(
            {f"{block}.attn.qkv": 3 * width}, f"{block}.attn.proj", width, width, width, "vision_heads", True
        )
        ups = {f"{block}.mlp.{name}": mlp for name in names.up}
        yield from _pair(ups, f"{block}.mlp.{names.down}", width, mlp, width, "vision_mlp", True)
    deep = [(f"visual.deepstack_merger_list.{i}", merged) for i in range(len(spec.deepstack_layers))]
    for merger, normed in [("visual.merger", width), *deep]:
        yield LayerLayout(f"{merger}.{names.merger_norm}", (normed,), not spec.rms_norm)
        up, down = f"{merger}.{names.merger_up}", f"{merger}.{names.merger_down}"
        yield from _pair({up: merged}, down, merged, merged, out, "merger", True)


def _text(spec: TextSpec) -> Iterator[LayerLayout]:
    width = spec.hidden_size
    yield from (
        LayerLayout(name, (spec.vocab_size, width), False, "exact", "vocab") for name in (EMBEDDING, OUTPUT_HEAD)
    )
    for i in range(spec.num_layers):
        yield from _block(f"model.layers.{i}", spec, spec.linear_attention_in(i), spec.experts_in(i))
    yield _norm("model.norm", width, spec)
    if spec.mtp_head:
        yield from (_norm(f"{MTP}.{n}", width, spec) for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"))
        yield LayerLayout(f"{MTP}.fc", (width, 2 * width), False, "matrix")
        yield from _block(f"{MTP}.layers.0", spec, None, spec.experts)


def _norm(name: str, size: int, spec: TextSpec) -> LayerLayout:
    return LayerLayout(name, (size,), float32=spec.zero_centered_norms)


def _block(
    block: str, spec: TextSpec, linear: LinearAttention | None, experts: Experts | None
) -> Iterator[LayerLayout]:
    width = spec.hidden_size

    def mlp(name: str, size: int, share: str, copies: int = 1) -> Iterator[LayerLayout]:
        ups = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        return _pair(ups, f"{name}.down_proj", width, size, width, share, False, copies)

    yield from (_norm(f"{block}.{norm}_layernorm", width, spec) for norm in ("input", "post_attention"))
    yield from _gated_delta(f"{block}.linear_attn", linear, width) if linear else _attention(f"{block}.self_attn", spec)
    if not experts:
        yield from mlp(f"{block}.mlp", spec.mlp_size, "mlp")
        return
    yield LayerLayout(f"{block}.mlp.gate", (experts.count, width), False, "exact")
    yield from mlp(f"{block}.mlp.experts.{{}}", experts.mlp_size, "expert_mlp", experts.count)
    if experts.shared_mlp_size:
        yield LayerLayout(f"{block}.mlp.shared_expert_gate", (1, width), False, "exact")
        yield from mlp(f"{block}.mlp.shared_expert", experts.shared_mlp_size, "shared_mlp")


def _attention(name: str, spec: TextSpec) -> Iterator[LayerLayout]:
    width, q, kv = spec.hidden_size, spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    gated = q * (1 + spec.attention_gate)
    for part, rows, share in (("q", gated, "heads"), ("k", kv, "kv_heads"), ("v", kv, "kv_heads")):
        yield LayerLayout(f"{name}.{part}_proj", (rows, width), spec.qkv_bias, "matrix", share)
    yield LayerLayout(f"{name}.o_proj", (width, q), spec.out_bias, "matrix", "heads", 1)
    if spec.qk_norm:
        yield from (_norm(f"{name}.{part}_norm", spec.head_size, spec) for part in "qk")


def _gated_delta(name: str, spec: LinearAttention, width: int) -> Iterator[LayerLayout]:
    channels, values, share = spec.conv_channels(spec.key_heads), spec.value_heads * spec.value_size, "linear_heads"
    ups = {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": values}
    yield from _pair(ups, f"{name}.out_proj", width, values, width, share, False)
    yield from (
        LayerLayout(f"{name}.in_proj_{part}", (spec.value_heads, width), False, "exact", share) for part in "ba"
    )
    yield LayerLayout(f"{name}.conv1d", (channels, 1, spec.conv_width), share=share, float32=True)
    for part in ("A_log", "dt_bias"):
        yield LayerLayout(f"{name}.{part}", (spec.value_heads,), share=share, float32=True, suffix="")
    yield LayerLayout(f"{name}.norm", (spec.value_size,), float32=True)


def check_layout(spec: ModelSpec, found: TensorShapes) -> None:
    """Refuse a checkpoint with a missing, left-over or misshapen tensor, naming it."""
    expected = expected_shapes(spec)
    optional = {f"{OUTPUT_HEAD}.weight"} if spec.text.tied_embeddings or spec.pooling else set()
    problems = {
        "lacks": sorted(expected.keys() - found.keys() - optional),
        "has weights that the model does not use:": sorted(found.keys() - expected.keys()),
        "disagrees with its config:": [
            f"{name} is {list(shape)} and should be {list(expected[name])}"
            for name, shape in found.items()
            if expected.get(name, shape) != shape
        ],
    }
    sentences = [f"The checkpoint {what} {first_few(names)}." for what, names in problems.items() if names]
    if problems["lacks"] == [f"{OUTPUT_HEAD}.weight"]:
        sentences.append("If it is an embedding model, add --task embed.")
    if sentences:
        raise SetupError(" ".join(sentences))


def first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
