// SIMD vectors of this processor's width, written with the compiler's portable vector extensions. Intrinsics are used
// only where the portable form compiles badly.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;

#if defined(__AVX512BW__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
constexpr int CACHE_LINE = 64;

using Vec = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class V = Vec>
INLINE V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
INLINE void store(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

// Loads a vector, or only the first `count` floats if that is fewer. The other lanes are zero.
INLINE Vec load_up_to(const float* from, Index count) {
    if (count >= LANES) return load(from);
#if defined(__AVX512F__)
    return (Vec)_mm512_maskz_loadu_ps((1 << std::max<Index>(count, 0)) - 1, from);
#else
    float lanes[LANES] = {};
    if (count > 0) std::memcpy(lanes, from, 4 * count);
    return load(lanes);
#endif
}

INLINE void store_up_to(float* to, Vec value, Index count) {
    if (count >= LANES) return store(to, value);
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, (1 << std::max<Index>(count, 0)) - 1, (__m512)value);
#else
    float lanes[LANES];
    store(lanes, value);
    if (count > 0) std::memcpy(to, lanes, 4 * count);
#endif
}

// Pins x in a register. Otherwise GCC reloads it for each use, or regroups the sums and runs out of registers.
template <class V>
INLINE V in_register(V x) {
#if defined(__AVX2__) && defined(__OPTIMIZE__)
    asm("" : "+v"(x));
#endif
    return x;
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }

INLINE Ints lane_numbers() {
    Ints numbers = {};
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Lane i of the result is lane Pick::at(i) of a and b laid end to end.
template <class Pick, int... I>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick::at(I)...});
#endif
}

template <class Pick>
INLINE Vec shuffle(Vec a, Vec b) {
    return shuffle<Pick>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Shuffles that take, from each pair of runs of `RUN` lanes, the first runs of a and b, or their second runs.
template <int RUN>
struct Firsts {
    static constexpr int at(int i) { return i & RUN ? LANES + i - RUN : i; }
};
template <int RUN>
struct Seconds {
    static constexpr int at(int i) { return i & RUN ? LANES + i : i + RUN; }
};
template <int RUN>
struct Swapped {
    static constexpr int at(int i) { return i ^ RUN; }
};

template <int RUN = LANES / 2>
INLINE void transpose(Vec (&rows)[LANES]) {
    UNROLL for (int i = 0; i < LANES; i++) {
        if (i & RUN) continue;
        Vec a = rows[i], b = rows[i | RUN];
        rows[i] = shuffle<Firsts<RUN>>(a, b);
        rows[i | RUN] = shuffle<Seconds<RUN>>(a, b);
    }
    if constexpr (RUN > 1) transpose<RUN / 2>(rows);
}

// Lane i is the sum of rows[i], which is overwritten.
template <int RUN = LANES / 2>
INLINE Vec sum_each(Vec* rows) {
    UNROLL for (int i = 0; i < RUN; i++) {
        rows[i] = shuffle<Firsts<RUN>>(rows[i], rows[i + RUN]) + shuffle<Seconds<RUN>>(rows[i], rows[i + RUN]);
    }
    if constexpr (RUN > 1) return sum_each<RUN / 2>(rows);
    return rows[0];
}

template <int RUN = LANES / 2>
INLINE float sum(Vec x) {
    x += shuffle<Swapped<RUN>>(x, x);
    if constexpr (RUN > 1) return sum<RUN / 2>(x);
    return x[0];
}

template <int RUN = LANES / 2>
INLINE float largest(Vec x) {
    x = larger(x, shuffle<Swapped<RUN>>(x, x));
    if constexpr (RUN > 1) return largest<RUN / 2>(x);
    return x[0];
}

// Adding this to a small float rounds it, and leaves the integer in the low bits.
constexpr float ROUNDER = 0x1.8p23f;
constexpr float LOG2_E = 1.4426950408889634f;

// 2^x, within 3e-7 for x up to 127. Below -100 it returns zero, which keeps slow denormals out of later steps.
INLINE Vec two_to_the(Vec x) {
    Vec rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
    Vec series = f * 1.5403530e-4f + 1.3333558e-3f;  // the terms are ln(2)^n / n!
    series = series * f + 9.6181291e-3f;
    series = series * f + 5.5504109e-2f;
    series = series * f + 2.4022651e-1f;
    series = series * f + 6.9314718e-1f;
    series = series * f + 1.0f;
    Vec power = (Vec)(((Words)rounded + 127) << 23);
    return x < -100.0f ? Vec{} : series * power;
}

using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

INLINE Vec half_to_float(Halves halves) {
#if defined(__AVX512BW__)
    return (Vec)_mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__) && defined(__F16C__)
    return (Vec)_mm256_cvtph_ps((__m128i)halves);
#else
    Words bits = __builtin_convertvector(halves, Words);
    return (Vec)((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;  // for finite values
#endif
}

// The next LANES bytes, each widened to 32 bits.
template <class Byte>
INLINE Ints widen(const char* from) {
#if defined(__AVX512BW__)
    const __m128i bytes = load<__m128i>(from);
    return (Ints)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
    const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
    return (Ints)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
    typedef Byte Bytes __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

// The next LANES bytes, each sign-extended to 16 bits.
INLINE Halves widen_to_halves(const char* from) {
#if defined(__AVX512BW__)
    return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
    return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
    using Bytes = int8_t __attribute__((vector_size(LANES)));
    return __builtin_convertvector(load<Bytes>(from), Halves);
#endif
}

// Looks up each lane in a table of 16 floats.
INLINE Vec look_up(const float* table, Ints index) {
#if defined(__AVX512BW__)
    return (Vec)_mm512_permutexvar_ps((__m512i)index, load<__m512>(table));
#else
    Vec values;
    UNROLL for (int i = 0; i < LANES; i++) values[i] = table[index[i]];
    return values;
#endif
}

// While one exists, its thread treats denormals as zero. On x86, an operation on one takes over a hundred cycles.
struct WithoutDenormals {
#if defined(__SSE__)
    const unsigned before = __builtin_ia32_stmxcsr();
    WithoutDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }  // flush to zero, and denormals are zero
    ~WithoutDenormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// Calls work(std::integral_constant<int, count>), for a count from 1 to MOST.
template <int MOST, class Work>
INLINE void with_constant(Index count, Work work) {
    if (count >= MOST) return work(std::integral_constant<int, MOST>{});
    if constexpr (MOST > 1) with_constant<MOST - 1>(count, work);
}
