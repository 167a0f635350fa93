// The integer `Arithmetic` of many::matmul. Each row of x is rounded to 8 bits in groups of GROUP columns, each with
// its own scale, so that an outlier coarsens only its group. The sums are exact, and the same on every processor.
#pragma once

#include "matmul_many.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_INTEGER_PRODUCTS
// Four products to a lane. One side must be unsigned, so 128 is added to W and taken off again.
using Operand = int8_t;
constexpr int WEIGHT_OFFSET = 128;
INLINE Ints operands(const char* weights) { return (Ints)(load<Words>(weights) ^ 0x80808080); }
INLINE Ints add_products(Ints sums, Ints w, Ints x) {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
#endif
}
#elif defined(__AVX2__)
#define HAS_INTEGER_PRODUCTS
// Two products to a lane, in 16 bits. The 8-bit instruction saturates, and avoiding that makes it no faster.
using Operand = int16_t;
constexpr int WEIGHT_OFFSET = 0;
#if defined(__AVX512BW__)
INLINE Ints operands(const char* weights) { return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(weights)); }
INLINE Ints add_products(Ints sums, Ints w, Ints x) { return sums + (Ints)_mm512_madd_epi16((__m512i)w, (__m512i)x); }
#else
INLINE Ints operands(const char* weights) { return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(weights)); }
INLINE Ints add_products(Ints sums, Ints w, Ints x) {
    // Left to itself, GCC regroups the additions and runs out of registers.
    asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16((__m256i)w, (__m256i)x)));
    return sums;
}
#endif
#endif

#if defined(HAS_INTEGER_PRODUCTS)
namespace many {

struct Integers {
    static constexpr int bits = 8, PER_WORD = 4 / sizeof(Operand);
    static constexpr Index GROUP = 128, MOST_DEPTH = 512 * PER_WORD, DEPTH_UNIT = GROUP;
    struct Group {
        float scale;
        int32_t start;  // of the sums: it cancels WEIGHT_OFFSET
    };
    Index width;
    Operand* x;
    Group* groups;

    static Index floats_needed(Index m, Index columns) {
        return m * ceil_div(columns, GROUP) * (GROUP * sizeof(Operand) + sizeof(Group)) / 4;
    }

    Integers(const float* from, Index step, Index m, Index columns, float* room, int threads)
        : width(round_up(columns, GROUP)), x((Operand*)room), groups((Group*)(x + m * width)) {
        for_each_row(m, width, threads, [&](Index row) {
            for (Index column = 0; column < columns; column += GROUP) {
                Index at = row * width + column;
                groups[at / GROUP] = round_group(from + row * step + column, columns - column, x + at);
            }
        });
    }

    static INLINE Group round_group(const float* from, Index count, Operand* to) {
        Vec most = {}, poison = {};  // NaN if a value is not finite
        for (int at = 0; at < GROUP; at += LANES) {
            Vec value = load_up_to(from + at, count - at);
            most = larger(most, larger(value, -value));
            poison += value * 0.0f;
        }
        const float scale = std::max(largest(most), 1e-30f) / 127, inverse = 1 / scale;
        int32_t whole[GROUP], total = 0;
        for (int at = 0; at < GROUP; at += LANES) {
            store(whole + at, (Ints)(load_up_to(from + at, count - at) * inverse + ROUNDER) - (Ints)splat(ROUNDER));
        }
        for (int i = 0; i < GROUP; i++) total += to[i] = whole[i];
        return {scale + sum(poison), -WEIGHT_OFFSET * total};
    }

    const void* x_at(Index row, Index column) const { return x + row * width + column; }

    static void lay_out(const Matrix& w, Index top, Index column, Index depth, float* to) {
        for (Index k = 0; k < depth; k += PER_WORD * LANES) {
            Vec rows[LANES];
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = (Vec)operands(w.row(top + i).data + column + k);
            transpose(rows);
            UNROLL for (int i = 0; i < LANES; i++) store(to + (k / PER_WORD + i) * PANEL, rows[i]);
        }
    }

    template <int ROWS>
    INLINE void tile(Vec (&sums)[ROWS][TILE_VECTORS], Index row, Index column, const float* panel, Index depth) const {
        for (const Index end = column + depth; column < end; column += GROUP) {
            const Operand* a = x + row * width + column;
            const Group* group = groups + (row * width + column) / GROUP;
            const Index groups_step = width / GROUP;
            Ints whole[ROWS][TILE_VECTORS];
            FOR_TILE(ROWS) whole[r][v] = Ints{} + (WEIGHT_OFFSET ? group[r * groups_step].start : 0);
            const Operand* last = a + std::min(GROUP, end - column);
            _Pragma("GCC unroll 2") for (; a < last; a += PER_WORD, panel += PANEL) {
                Ints b[TILE_VECTORS];
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) b[v] = load<Ints>(panel + v * LANES);
                FOR_TILE(ROWS) whole[r][v] = add_products(whole[r][v], b[v], Ints{} + load<int32_t>(a + r * width));
            }
            FOR_TILE(ROWS) sums[r][v] += to_float(whole[r][v]) * group[r * groups_step].scale;
        }
    }
};

}  // namespace many
#endif
