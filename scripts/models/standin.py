"""Write a stand-in checkpoint in the layout of the published ones.

    python -m scripts.models.standin SHAPE OUT [--seed N]

Seeded random weights and a byte vocabulary, for tests (no download):
    tiny      12 heads, 2 KV heads, tied embeddings: the 2B's head layout
    tiny7     28 heads, 4 KV heads, separate output head: the 7B's head layout
    gpu       two layers with the 7B's heads at their real sizes, as GPU kernels see them
Seeded random weights and Qwen's real vocabulary, for benchmarks:
    small     about 200M parameters
    2b        the exact shape of Qwen2-VL-2B-Instruct (4.4 GB)
    7b        the exact shape of Qwen2-VL-7B-Instruct (16.6 GB)
    3.5-0.8b  the exact shape of Qwen3.5-0.8B (1.7 GB), with Qwen2's vocabulary padded to its size
Trained text weights and a random vision tower:
    smollm    HuggingFaceTB/SmolLM2-135M-Instruct as the text model (9 heads, 3 KV heads). A Llama
              layer is a Qwen2 layer with zero q/k/v biases, so it chats exactly as the original.

Random weights are scaled, and the tiny shapes' rope_theta lowered, so that a wrong position on
any of the three axes moves the log-probabilities far more than rounding does.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from scripts.models.standin_qwen3_5 import write_qwen3_5

QWEN3_5 = "3.5-0.8b"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>"),
    *("<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"),
]
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Renders what the published Instruct template renders. Like it, it knows nothing of tools.
TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' or 'image' in p or 'image_url' in p %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif p.type == 'video' or 'video' in p %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif 'text' in p %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    mrope: list[int]
    theta: float
    tied: bool
    vocab: int
    v_dim: int
    v_depth: int
    v_heads: int
    context: int = 32768
    norm_eps: float = 1e-6


SHAPES = {
    "tiny": Shape(192, 512, 2, 12, 2, [2, 3, 3], 100.0, True, 1100, 64, 2, 4),
    "tiny7": Shape(448, 1100, 2, 28, 4, [2, 3, 3], 100.0, False, 300, 256, 2, 16),
    "gpu": Shape(3584, 1100, 2, 28, 4, [16, 24, 24], 1e3, False, 300, 320, 2, 4),
    "small": Shape(512, 2816, 12, 4, 2, [16, 24, 24], 1e6, True, 151936, 640, 12, 8),
    "2b": Shape(1536, 8960, 28, 12, 2, [16, 24, 24], 1e6, True, 151936, 1280, 32, 16),
    "7b": Shape(3584, 18944, 28, 28, 4, [16, 24, 24], 1e6, False, 152064, 1280, 32, 16),
    "smollm": Shape(576, 1536, 30, 9, 3, [8, 12, 12], 1e5, True, 49216, 128, 2, 8, context=8192, norm_eps=1e-5),
}


def byte_tokenizer(corpus: Iterable[str] = (), size: int = 256) -> Tokenizer:
    """A byte-level BPE that splits text as Qwen's does. As in Qwen's, "!" is token 0."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def qwen_tokenizer() -> Tokenizer:
    """Qwen's vocabulary, from the BPE ranks that its makers ship in their qwen-agent package."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "qwen-agent==0.0.34"]
        subprocess.run(pip, check=True)
        with zipfile.ZipFile(next(Path(folder).glob("qwen_agent-*.whl"))) as wheel:
            ranks = wheel.extract("qwen_agent/utils/qwen.tiktoken", folder)
        tokenizer = TikTokenConverter(vocab_file=ranks, pattern=SPLIT, extra_special_tokens=[]).converted()
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def random_weights(s: Shape, seed: int) -> dict[str, torch.Tensor]:
    rng, weights = torch.Generator().manual_seed(seed), {}

    def put(name: str, *shape: int, std: float, mean: float = 0.0) -> None:
        weights[name] = torch.empty(shape).normal_(mean, std, generator=rng).bfloat16()

    def linear(name: str, out: int, inp: int, bias: bool = True, gain: float = 1.0) -> None:
        put(f"{name}.weight", out, inp, std=gain / inp**0.5)
        if bias:
            put(f"{name}.bias", out, std=0.1)

    def norm(name: str, dim: int, bias: bool = False) -> None:
        put(f"{name}.weight", dim, std=0.1, mean=1.0)
        if bias:
            put(f"{name}.bias", dim, std=0.1)

    put("visual.patch_embed.proj.weight", s.v_dim, 3, 2, 14, 14, std=1176**-0.5)
    for i in range(s.v_depth):
        block = f"visual.blocks.{i}"
        norm(f"{block}.norm1", s.v_dim, bias=True)
        norm(f"{block}.norm2", s.v_dim, bias=True)
        linear(f"{block}.attn.qkv", 3 * s.v_dim, s.v_dim, gain=1.3)
        linear(f"{block}.attn.proj", s.v_dim, s.v_dim, gain=s.v_depth**-0.5)
        linear(f"{block}.mlp.fc1", 4 * s.v_dim, s.v_dim)
        linear(f"{block}.mlp.fc2", s.v_dim, 4 * s.v_dim, gain=s.v_depth**-0.5)
    norm("visual.merger.ln_q", s.v_dim, bias=True)
    linear("visual.merger.mlp.0", 4 * s.v_dim, 4 * s.v_dim)
    linear("visual.merger.mlp.2", s.hidden, 4 * s.v_dim)

    kv_dim = s.hidden // s.heads * s.kv_heads
    put("model.embed_tokens.weight", s.vocab, s.hidden, std=2.5 / s.hidden**0.5)
    for i in range(s.layers):
        layer = f"model.layers.{i}"
        norm(f"{layer}.input_layernorm", s.hidden)
        norm(f"{layer}.post_attention_layernorm", s.hidden)
        linear(f"{layer}.self_attn.q_proj", s.hidden, s.hidden, gain=1.4)
        linear(f"{layer}.self_attn.k_proj", kv_dim, s.hidden, gain=1.4)
        linear(f"{layer}.self_attn.v_proj", kv_dim, s.hidden)
        linear(f"{layer}.self_attn.o_proj", s.hidden, s.hidden, bias=False, gain=s.layers**-0.5)
        linear(f"{layer}.mlp.gate_proj", s.mlp, s.hidden, bias=False)
        linear(f"{layer}.mlp.up_proj", s.mlp, s.hidden, bias=False)
        linear(f"{layer}.mlp.down_proj", s.hidden, s.mlp, bias=False, gain=(2 / s.layers) ** 0.5)
    norm("model.norm", s.hidden)
    if not s.tied:
        put("lm_head.weight", s.vocab, s.hidden, std=2.5 / s.hidden**0.5)
    return weights


def graft_smollm(weights: dict[str, torch.Tensor]) -> Tokenizer:
    trained = load_file(hf_hub_download(SMOLLM, "model.safetensors"))
    embed = trained["model.embed_tokens.weight"]
    spare = len(weights["model.embed_tokens.weight"]) - len(embed)
    trained["model.embed_tokens.weight"] = torch.cat([embed, embed.mean(0).expand(spare, -1)])
    for name, tensor in weights.items():
        if name.startswith("model.") and name.endswith(".bias"):
            tensor.zero_()
    weights.update(trained)
    return Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))


def write_checkpoint(
    out: Path,
    s: Shape,
    weights: dict[str, torch.Tensor],
    tokenizer: Tokenizer,
    min_pixels: int = 3136,
    max_pixels: int = 12845056,
    tokenizer_class: str = "Qwen2Tokenizer",
) -> None:
    """Write every file of a checkpoint. Qwen's special tokens are added after the tokenizer's own."""
    out.mkdir(parents=True, exist_ok=True)
    # The published 2B is reported to list its last two tokens in tokenizer_config.json alone.
    tokenizer.add_special_tokens(SPECIAL[:-2])
    tokenizer.save(str(out / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL[-2:])
    ids = {token.strip("<|>"): tokenizer.token_to_id(token) for token in SPECIAL}

    names = list(weights)
    where: dict[str, str] = {}
    for n, part in enumerate((names[: len(names) * 2 // 3], names[len(names) * 2 // 3 :]), 1):
        file = f"model-0000{n}-of-00002.safetensors"
        save_file({name: weights[name] for name in part}, out / file, {"format": "pt"})
        where |= dict.fromkeys(part, file)

    files = {
        "model.safetensors.index.json": {
            "metadata": {"total_size": sum(w.nbytes for w in weights.values())},
            "weight_map": where,
        },
        "config.json": {
            "architectures": ["Qwen2VLForConditionalGeneration"],
            "model_type": "qwen2_vl",
            "bos_token_id": ids["endoftext"],
            "eos_token_id": ids["im_end"],
            "vision_start_token_id": ids["vision_start"],
            "vision_end_token_id": ids["vision_end"],
            "vision_token_id": ids["vision_pad"],
            "image_token_id": ids["image_pad"],
            "video_token_id": ids["video_pad"],
            "hidden_act": "silu",
            "hidden_size": s.hidden,
            "intermediate_size": s.mlp,
            "max_position_embeddings": s.context,
            "max_window_layers": s.layers,
            "num_attention_heads": s.heads,
            "num_hidden_layers": s.layers,
            "num_key_value_heads": s.kv_heads,
            "rms_norm_eps": s.norm_eps,
            "rope_theta": s.theta,
            "rope_scaling": {"type": "mrope", "mrope_section": s.mrope},
            "sliding_window": 32768,
            "use_sliding_window": False,
            "tie_word_embeddings": s.tied,
            "torch_dtype": "bfloat16",
            "vocab_size": s.vocab,
            "vision_config": {
                "depth": s.v_depth,
                "embed_dim": s.v_dim,
                "mlp_ratio": 4,
                "num_heads": s.v_heads,
                "in_chans": 3,
                "hidden_size": s.hidden,
                "patch_size": 14,
                "spatial_merge_size": 2,
                "spatial_patch_size": 14,
                "temporal_patch_size": 2,
            },
        },
        "generation_config.json": {
            "bos_token_id": ids["endoftext"],
            "pad_token_id": ids["endoftext"],
            "eos_token_id": [ids["im_end"], ids["endoftext"]],
            "do_sample": True,
            "temperature": 0.01,
            "top_p": 0.001,
            "top_k": 1,
        },
        "preprocessor_config.json": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": "Qwen2VLProcessor",
            "min_pixels": min_pixels,
            "max_pixels": max_pixels,
            "patch_size": 14,
            "temporal_patch_size": 2,
            "merge_size": 2,
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
        },
        "tokenizer_config.json": {
            "tokenizer_class": tokenizer_class,
            "added_tokens_decoder": {
                i: {"content": token.content, "special": token.special, "normalized": False}
                for i, token in tokenizer.get_added_tokens_decoder().items()
            },
            "bos_token": None,
            "unk_token": None,
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "clean_up_tokenization_spaces": False,
            "model_max_length": 32768,
            "chat_template": TEMPLATE,
        },
        "chat_template.json": {"chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=2) + "\n")


def write_standin(name: str, out: Path, seed: int = 0, offline: bool = False) -> None:
    """If `offline`, a shape with Qwen's vocabulary keeps its size but gets a tokenizer of bytes."""
    if name == QWEN3_5:
        tokenizer = byte_tokenizer() if offline else qwen_tokenizer()
        tokenizer.add_special_tokens(SPECIAL)
        write_qwen3_5(out, tokenizer, seed)
        return
    shape = SHAPES[name]
    weights = random_weights(shape, seed)
    if name == "smollm":
        write_checkpoint(out, shape, weights, graft_smollm(weights), tokenizer_class="PreTrainedTokenizerFast")
        return
    tokenizer = byte_tokenizer() if offline or shape.vocab < 150_000 else qwen_tokenizer()
    head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    head[tokenizer.get_vocab_size() + len(SPECIAL) :] = 0  # rows that pad the vocabulary are never likely
    write_checkpoint(out, shape, weights, tokenizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=[*SHAPES, QWEN3_5])
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_standin(args.shape, args.out, args.seed)
