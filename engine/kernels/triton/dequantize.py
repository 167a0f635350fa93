"""Dequantization inside a kernel.

From sm_80 on, a few lines of PTX produce 16-bit weights two at a time. Older GPUs use plain Triton.
"""

import torch
import triton
import triton.language as tl

ZERO_POINT_BITS = tl.constexpr(0x1FF)


@triton.jit
def dequantize_words(
    words, INDEX: tl.constexpr, stored, table, DTYPE: tl.constexpr,
    KIND: tl.constexpr, LOOKUP: tl.constexpr, CAPABILITY: tl.constexpr,
):  # fmt: skip
    """Dequantize value INDEX of each int16 word. `stored` [rows, 1] holds the scales, as `Weight` describes."""
    if KIND == "int4" or KIND == "int8":
        zero = (stored & ZERO_POINT_BITS).to(tl.float32)
        stored &= ~ZERO_POINT_BITS
    scale = stored.to(tl.float32, bitcast=True)
    PTX: tl.constexpr = CAPABILITY >= 80 and DTYPE != tl.float32
    BFLOAT: tl.constexpr = DTYPE == tl.bfloat16
    if PTX and KIND == "int4":
        offset, factor = (-zero - (128.0 if BFLOAT else 1024.0)).to(DTYPE), scale.to(DTYPE)
        values = tl.inline_asm_elementwise(
            _int4(INDEX, BFLOAT), "=r,r,r,r", [words, offset, factor], factor.dtype, True, 2
        )
    elif PTX and KIND == "fp8":
        factor = (scale * (2.0**120 if BFLOAT else 256.0)).to(DTYPE)
        values = tl.inline_asm_elementwise(_fp8(INDEX, BFLOAT), "=r,r,r", [words, factor], factor.dtype, True, 2)
    elif PTX and KIND == "table4":  # the compiler merges the four equal look-ups of a word
        factor = scale.to(DTYPE)
        found = tl.inline_asm_elementwise(
            LOOKUP, "=r,=r,=r,=r,r", [words], (factor.dtype, factor.dtype, factor.dtype, factor.dtype), True, 2
        )
        values = tl.inline_asm_elementwise(_multiply(BFLOAT), "=r,r,r", [found[INDEX], factor], factor.dtype, True, 2)
    elif KIND == "int4":
        values = (((words >> 4 * INDEX) & 15).to(tl.float32) - zero) * scale
    elif KIND == "table4":
        values = tl.load(table + ((words >> 4 * INDEX) & 15)) * scale
    elif KIND == "fp8":
        values = from_e4m3((words >> 8 * INDEX).to(tl.uint8), False).to(tl.float32) * scale
    else:  # int-to-float conversion is slow, so put the integer into the mantissa of 2 ** 23 and subtract that
        codes = (words.to(tl.int32) >> 8 * INDEX) & 255
        values = ((codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zero)) * scale
    return values.to(DTYPE)


@triton.jit
def from_e4m3(bits, NATIVE: tl.constexpr):
    """Convert e4m3 bytes to float16. NATIVE uses the instruction that GPUs have from sm_89 on."""
    if NATIVE:
        values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # moving the bits gives 1/256 of each value, exactly, since a float16's exponent has a bias larger by 8
        wide = bits.to(tl.uint16)
        values = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def from_e5m2(bits):
    """Convert e5m2 bytes to float16. Each byte is the upper half of its float16."""
    return (bits.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)


# sm_80 has no multiplication or addition of bfloat16 pairs, so both are written as a multiply-add. Adding -0 changes
# nothing.


@triton.constexpr_function
def _multiply(bfloat16):
    return f"{{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.{'bf' if bfloat16 else 'f'}16x2 $0, $1, $2, z; }}"


@triton.constexpr_function
def _int4(index, bfloat16):
    """A nibble in the mantissa of a power of two reads as that power plus the nibble (arXiv:2211.10017)."""
    pair, power, one = ("bf16x2", 0x43004300, 0x3F803F80) if bfloat16 else ("f16x2", 0x64006400, 0x3C003C00)
    return f"""{{
        .reg .b32 t, one, z;
        mov.b32 one, {one};
        mov.b32 z, 0x80008000;
        shr.b32 t, $1, {4 * index};
        lop3.b32 t, t, 0x000F000F, {power}, 0xEA;
        fma.rn.{pair} t, t, one, $2;
        fma.rn.{pair} $0, t, $3, z;
    }}"""


@triton.constexpr_function
def _fp8(index, bfloat16):
    """Shift the sign and the other seven bits into place. The scale corrects for the different exponent bias."""
    pair, shift = ("bf16x2", 4) if bfloat16 else ("f16x2", 1)
    return f"""{{
        .reg .b32 t, rest, z;
        mov.b32 z, 0x80008000;
        shl.b32 t, $1, {8 - 8 * index};
        shr.b32 rest, t, {shift};
        and.b32 rest, rest, {0x7F007F00 >> shift};
        lop3.b32 t, t, z, rest, 0xEA;
        fma.rn.{pair} $0, t, $2, z;
    }}"""


def lookup_ptx(table: torch.Tensor, dtype: torch.dtype) -> str:
    """PTX that looks up the eight nibbles of two words among 16 values, without touching memory.

    `prmt` picks four bytes out of eight. So each byte of the values is found in both halves of the table, and a
    nibble's highest bit then picks the half.
    """
    planes = table.to("cpu", dtype).view(torch.uint8).view(16, 2).T.contiguous().view(torch.uint32).tolist()
    lines = [".reg .b32 within, half, a, b, byte<2>, first<2>, second<2>"]
    lines += [
        "and.b32 within, $4, 0x77777777",
        "shr.b32 half, $4, 1",
        "lop3.b32 half, half, 0x44444444, 0x32103210, 0xEA",
    ]
    for word in ("first", "second"):
        for byte, (p, q, r, s) in enumerate(planes):
            lines += [f"prmt.b32 a, {p}, {q}, within", f"prmt.b32 b, {r}, {s}, within"]
            lines += [f"prmt.b32 byte{byte}, a, b, half"]
        lines += [f"prmt.b32 {word}0, byte0, byte1, 0x5140", f"prmt.b32 {word}1, byte0, byte1, 0x7362"]
        lines += ["shr.b32 within, within, 16", "shr.b32 half, half, 16"]
    lines += [f"prmt.b32 ${i}, first{i // 2}, second{i // 2}, {0x7632 if i % 2 else 0x5410}" for i in range(4)]
    return "{\n" + "".join(f"{line};\n" for line in lines) + "}"
