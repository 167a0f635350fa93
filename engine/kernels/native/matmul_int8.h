// The integer `Arithmetic` of many::matmul. Each row of x is rounded to 8 bits in groups of STEP columns, each with
// its own scale, so that an outlier coarsens only its group. The sums are exact.
//
// The instructions multiply unsigned bytes by signed ones, so 128 is added to W and taken off again.
#pragma once

#include "matmul_many.h"

#if defined(__AVX2__)
#define HAS_INT8_MATMUL

namespace many {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
INLINE Ints add_products(Ints sums, Ints w, Ints x) {
#if defined(__AVX512VNNI__)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x);
#endif
}

// The magnitude that a group's scale must bring down to LARGEST_REACH.
INLINE Vec reach(Vec x) { return larger(x, -x); }
constexpr float LARGEST_REACH = 127;

// Adds the products over `words` words of each row of x. Those rows are X_STEP words apart.
template <int X_STEP, int ROWS>
INLINE void add_products(Ints (&sums)[ROWS][TILE_VECTORS], const float* x, const float* panel, Index words) {
    _Pragma("GCC unroll 2") for (const float* end = x + words; x < end; x++, panel += PANEL) {
        Ints w[TILE_VECTORS];
        prefetch_panel(panel);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) w[v] = load<Ints>(panel + v * LANES);
        FOR_TILE(ROWS) sums[r][v] = add_products(sums[r][v], w[v], Ints{} + load<int32_t>(x + r * X_STEP));
    }
}
constexpr int ROWS_AT_ONCE = TILE_ROWS;
#else
// Eight columns, as two words. A vector of W has them for LANES rows, and one of x repeats those of one row.
struct Octet {
    Ints first, second;
};

// Without VNNI, four products are summed in 16 bits before they are widened: columns 0, 1, 4 and 5 of an octet, and
// columns 2, 3, 6 and 7. That takes five instructions for an octet, where floats take eight.
INLINE Ints add_products(Ints sums, Octet w, Octet x) {
#if defined(__AVX512BW__)
    const __m512i first = _mm512_maddubs_epi16((__m512i)w.first, (__m512i)x.first);
    const __m512i second = _mm512_maddubs_epi16((__m512i)w.second, (__m512i)x.second);
    const Ints products = (Ints)_mm512_madd_epi16(_mm512_add_epi16(first, second), _mm512_set1_epi16(1));
#else
    const __m256i first = _mm256_maddubs_epi16((__m256i)w.first, (__m256i)x.first);
    const __m256i second = _mm256_maddubs_epi16((__m256i)w.second, (__m256i)x.second);
    const Ints products = (Ints)_mm256_madd_epi16(_mm256_add_epi16(first, second), _mm256_set1_epi16(1));
#endif
    return in_register(sums + products);
}

// Such a sum cannot overflow if the positive ones among its four values of x add up to at most 128, and the negative
// ones likewise. Rounding them adds at most 2.
INLINE Vec reach(Vec x) {
    auto sum_of_four = [](Vec part) {
        part += shuffle<Swapped<1>>(part, part);
        return part + shuffle<Swapped<4>>(part, part);
    };
    return larger(sum_of_four(larger(x, Vec{})), sum_of_four(larger(-x, Vec{})));
}
constexpr float LARGEST_REACH = 126;

template <int X_STEP, int ROWS>
INLINE void add_products(Ints (&sums)[ROWS][TILE_VECTORS], const float* x, const float* panel, Index words) {
    for (const float* end = x + words; x < end; x += 2, panel += 2 * PANEL) {
        Octet w[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            w[v] = {load<Ints>(panel + v * LANES), load<Ints>(panel + PANEL + v * LANES)};
        }
        FOR_TILE(ROWS) {
            const Octet values = {Ints{} + load<int32_t>(x + r * X_STEP), Ints{} + load<int32_t>(x + r * X_STEP + 1)};
            sums[r][v] = add_products(sums[r][v], w[v], values);
        }
    }
}
constexpr int ROWS_AT_ONCE = TILE_ROWS / 2;  // the registers hold two words of W
#endif

struct Integers {
    static constexpr Index bits = 8, PER_WORD = 4, STEP = 128, MOST_DEPTH = 2048;
    // A step holds each row's bytes, and then a cache line with each row's `Group`.
    static constexpr Index ROW_WORDS = STEP / PER_WORD, STEP_WORDS = TILE_ROWS * ROW_WORDS + CACHE_LINE / 4;
    struct Group {
        float scale;
        int32_t start;  // the initial value of the sums, which cancels the 128 that was added to W
    };
    static_assert(TILE_ROWS * sizeof(Group) <= CACHE_LINE);

    static INLINE void pack(const float* from, Index count, int r, float* to) {
        Vec values[STEP / LANES], most = {}, poison = {};  // NaN if a value is not finite
        UNROLL for (int i = 0; i < STEP / LANES; i++) {
            values[i] = load_up_to(from + i * LANES, count - i * LANES);
            most = larger(most, reach(values[i]));
            poison += values[i] * 0.0f;
        }
        const float scale = std::max(largest(most), 1e-30f) / LARGEST_REACH, inverse = 1 / scale;
        int32_t whole[STEP], total = 0;
        UNROLL for (int i = 0; i < STEP / LANES; i++) {
            store(whole + i * LANES, (Ints)(values[i] * inverse + ROUNDER) - (Ints)splat(ROUNDER));
        }
        int8_t* bytes = (int8_t*)(to + r * ROW_WORDS);
        for (int i = 0; i < STEP; i++) total += bytes[i] = whole[i];
        ((Group*)(to + TILE_ROWS * ROW_WORDS))[r] = {scale + sum(poison), -128 * total};
    }

    static void lay_out(const Matrix& w, Index top, Index column, Index depth, float* to) {
        const char* from[LANES];
        UNROLL for (int i = 0; i < LANES; i++) from[i] = w.row(top + i).data + column;
        for (Index k = 0; k < depth; k += PER_WORD * LANES) {
            Vec rows[LANES];
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = (Vec)(load<Words>(from[i] + k) ^ 0x80808080);
            transpose(rows);
            UNROLL for (int i = 0; i < LANES; i++) store(to + (k / PER_WORD + i) * PANEL, rows[i]);
        }
    }

    template <int ROWS, int FIRST = 0>
    static INLINE void step(Vec (&sums)[ROWS][TILE_VECTORS], const float* x, const float* panel, Index depth) {
        constexpr int COUNT = std::min(ROWS - FIRST, ROWS_AT_ONCE);
        const Group* groups = (const Group*)(x + TILE_ROWS * ROW_WORDS) + FIRST;
        Ints whole[COUNT][TILE_VECTORS];
        FOR_TILE(COUNT) whole[r][v] = Ints{} + groups[r].start;
        add_products<ROW_WORDS>(whole, x + FIRST * ROW_WORDS, panel, std::min(depth, STEP) / PER_WORD);
        FOR_TILE(COUNT) sums[FIRST + r][v] += to_float(whole[r][v]) * groups[r].scale;
        if constexpr (FIRST + COUNT < ROWS) step<ROWS, FIRST + COUNT>(sums, x, panel, depth);
    }
};

}  // namespace many
#endif
