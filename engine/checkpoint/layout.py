"""The tensors that a checkpoint must hold, under their published names."""

from engine.checkpoint.spec import ModelSpec
from engine.errors import SetupError

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"


def published_name(stored: str) -> str:
    """Newer transformers nest both towers under `model.`."""
    for nested, published in (("model.visual.", "visual."), ("model.language_model.", "model.")):
        if stored.startswith(nested):
            return published + stored.removeprefix(nested)
    return stored


def expected_shapes(spec: ModelSpec) -> Shapes:
    text, vision = spec.text, spec.vision
    shapes: Shapes = {}

    def layer(name: str, *shape: int, bias: bool) -> None:
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    width, patch = vision.hidden_size, vision.patch_size
    layer("visual.patch_embed.proj", width, 3, vision.temporal_patch_size, patch, patch, bias=False)
    for block in (f"visual.blocks.{i}" for i in range(vision.num_layers)):
        layer(f"{block}.norm1", width, bias=True)
        layer(f"{block}.attn.qkv", 3 * width, width, bias=True)
        layer(f"{block}.attn.proj", width, width, bias=True)
        layer(f"{block}.norm2", width, bias=True)
        layer(f"{block}.mlp.fc1", vision.mlp_size, width, bias=True)
        layer(f"{block}.mlp.fc2", width, vision.mlp_size, bias=True)
    layer("visual.merger.ln_q", width, bias=True)
    layer("visual.merger.mlp.0", vision.merged_size, vision.merged_size, bias=True)
    layer("visual.merger.mlp.2", text.hidden_size, vision.merged_size, bias=True)

    width, kv_width = text.hidden_size, text.num_kv_heads * text.head_size
    shapes[EMBEDDING] = shapes[OUTPUT_HEAD] = (text.vocab_size, width)
    for block in (f"model.layers.{i}" for i in range(text.num_layers)):
        layer(f"{block}.input_layernorm", width, bias=False)
        layer(f"{block}.self_attn.q_proj", width, width, bias=True)
        layer(f"{block}.self_attn.k_proj", kv_width, width, bias=True)
        layer(f"{block}.self_attn.v_proj", kv_width, width, bias=True)
        layer(f"{block}.self_attn.o_proj", width, width, bias=False)
        layer(f"{block}.post_attention_layernorm", width, bias=False)
        layer(f"{block}.mlp.gate_proj", text.mlp_size, width, bias=False)
        layer(f"{block}.mlp.up_proj", text.mlp_size, width, bias=False)
        layer(f"{block}.mlp.down_proj", width, text.mlp_size, bias=False)
    layer("model.norm", width, bias=False)
    return shapes


def check_layout(spec: ModelSpec, found: Shapes) -> None:
    """Refuse a checkpoint with a missing, left-over or misshapen tensor, naming it."""
    expected = expected_shapes(spec)
    optional = {OUTPUT_HEAD} if spec.text.tied_embeddings else set()
    problems = {
        "lacks": sorted(expected.keys() - found.keys() - optional),
        "has weights that the model does not use:": sorted(found.keys() - expected.keys()),
        "disagrees with its config:": [
            f"{name} is {list(shape)} and should be {list(expected[name])}"
            for name, shape in found.items()
            if expected.get(name, shape) != shape
        ],
    }
    sentences = [f"The checkpoint {what} {_first_few(names)}." for what, names in problems.items() if names]
    if sentences:
        raise SetupError(" ".join(sentences))


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
