// The weight formats. Each dequantizes a run of PARTS * LANES weights of one row into PARTS vectors of floats, in
// whichever order is cheapest. `place` says which weight of the run ends up in a given lane of a given part.
#pragma once

#include "simd.h"

enum Kind : Index { FLOAT32, BFLOAT16, FLOAT16, INT8, GROUPED_INT4, GROUPED_INT8, GROUPED_TABLE4, E4M3, E5M2 };

// Mirrored by `Matrix` in library.py. Grouped weights are laid out as packed.py says.
struct Matrix {
    Kind kind;
    Index rows, columns;
    Index row_bytes;  // rows are padded to a multiple of PADDING weights
    Index row_scales, group_shift;
    const char* data;
    const float* scales;  // one for each row, or null
    const float* bias;    // likewise
    const float *group_scales, *table;

    struct Row {
        const char* data;
        const float* scales;
    };

    // A tile may extend past the last row. It then reads the last row again, and those results are dropped.
    Row row(Index index) const {
        index = std::min(index, rows - 1);
        return {data + index * row_bytes, group_scales + index * row_scales};
    }
};

using Row = Matrix::Row;
constexpr Index PADDING = 64, CHUNK = 32;

template <int BITS_, int PARTS_ = 1>
struct InOrder {
    static constexpr int BITS = BITS_, PARTS = PARTS_;
    static constexpr bool HAS_DOT = false;  // whether it has `round_x` and `add_dot`, a fast path for one or two rows
    static constexpr int place(int part, int lane) { return part * LANES + lane; }
    Index group_shift;
    InOrder(const Matrix& w) : group_shift(w.group_shift) {}
};

struct Float32 : InOrder<32> {
    using InOrder::InOrder;
    INLINE Vec part(Row row, Index column, int) const { return load(row.data + 4 * column); }
};

struct BFloat16 : InOrder<16, 2> {
    using InOrder::InOrder;
    static constexpr int place(int odd, int lane) { return 2 * lane + odd; }
    static INLINE Vec half_of(Vec pairs, int odd) {
        return (Vec)(odd ? (Words)pairs & 0xffff0000 : (Words)pairs << 16);
    }
    INLINE Vec part(Row row, Index column, int odd) const { return half_of(load(row.data + 2 * column), odd); }
};

struct Float16 : InOrder<16> {
    using InOrder::InOrder;
    INLINE Vec part(Row row, Index column, int) const { return half_to_float(load<Halves>(row.data + 2 * column)); }
};

struct Int8 : InOrder<8> {
    using InOrder::InOrder;
    INLINE Vec part(Row row, Index column, int) const { return to_float(widen<int8_t>(row.data + column)); }
};

// Returns each value divided by 256, because a float16's exponent bias is larger than e4m3's by 8.
INLINE Vec e4m3_over_256(const char* from) { return half_to_float(widen_to_halves(from) << 7 & 0xbf80); }

struct GroupedE4M3 : InOrder<8, CHUNK / LANES> {
    using InOrder::InOrder;
    INLINE Vec part(Row row, Index column, int p) const {
        return e4m3_over_256(row.data + column + p * LANES) * (row.scales[column >> group_shift] * 256);
    }
};

struct GroupedInt8 : InOrder<8, CHUNK / LANES> {
    using InOrder::InOrder;
    INLINE Vec part(Row row, Index column, int p) const {
        const float* group = row.scales + 2 * (column >> group_shift);
        return to_float(widen<uint8_t>(row.data + column + p * LANES)) * group[0] + group[1];
    }
};

// A byte's two nibbles go to adjacent parts, so that the byte is loaded and extended only once.
struct Nibbles : InOrder<4, CHUNK / LANES> {
    using InOrder::InOrder;
    static constexpr int place(int p, int lane) { return p % 2 * CHUNK / 2 + p / 2 * LANES + lane; }
    static INLINE Ints codes(Row row, Index column, int p) {
        Ints bytes = widen<uint8_t>(row.data + (column >> 1) + p / 2 * LANES);
        return p % 2 ? bytes >> 4 : bytes & 15;
    }
};

struct GroupedInt4 : Nibbles {
    using Nibbles::Nibbles;
    INLINE Vec part(Row row, Index column, int p) const {
        const float* group = row.scales + 2 * (column >> group_shift);
        return to_float(codes(row, column, p)) * group[0] + group[1];
    }
};

#if defined(__AVX2__) && !defined(__AVX512BW__)
// AVX2 looks up 32 bytes at once, but only 8 floats, and slowly. So the table is rounded to 16-bit integers, which
// moves a weight by at most 1.6e-5 of its group's largest.
struct GroupedTable4 : InOrder<4, 4> {
    __m256i low, high;
    float unit = 1e-30f;
    static constexpr int place(int p, int lane) { return lane / 4 * 16 + p / 2 * 8 + lane % 4 * 2 + p % 2; }

    GroupedTable4(const Matrix& w) : InOrder(w) {
        for (int i = 0; i < 16; i++) unit = std::max(unit, std::abs(w.table[i]) / 32767);
        char bytes[2][32];
        for (int i = 0; i < 32; i++) {
            const long whole = std::lround(w.table[i % 16] / unit);
            bytes[0][i] = whole, bytes[1][i] = whole >> 8;
        }
        low = load<__m256i>(bytes[0]), high = load<__m256i>(bytes[1]);
        unit /= 65536;
    }

    // Half of a run's weights: 0 to 7 and 16 to 23, or the others.
    INLINE __m256i integers(Row row, Index column, int half) const {
        const Words twice = (Words)_mm256_broadcastsi128_si256(load<__m128i>(row.data + (column >> 1)));
        const __m256i codes = (__m256i)(twice >> Words{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0f);
        const __m256i a = _mm256_shuffle_epi8(low, codes), b = _mm256_shuffle_epi8(high, codes);
        return half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b);
    }

    // Dequantizing takes longer than reading, so for one or two rows we quantize x instead, to 15 bits: the most for
    // which four products fit in an int32. A run becomes 32 integers, ordered as in `integers`, and a vector of their
    // scale.
    static constexpr bool HAS_DOT = true;

    void round_x(const float* run, float* to) const {
        Vec most = {}, poison = {};  // NaN if a value is not finite
        for (int at = 0; at < CHUNK; at += LANES) {
            most = larger(most, larger(load(run + at), -load(run + at)));
            poison += load(run + at) * 0.0f;
        }
        const float scale = std::max(largest(most), 1e-20f) / 16383;
        auto whole = [&](int at) { return _mm256_cvtps_epi32((__m256)(load(run + at) / scale)); };
        for (int half = 0; half < 2; half++) {
            const __m256i packed = _mm256_packs_epi32(whole(8 * half), whole(16 + 8 * half));
            store(to + half * LANES, _mm256_permute4x64_epi64(packed, 0b11011000));
        }
        store(to + 2 * LANES, splat(scale * (unit * 65536) + sum(poison)));
    }

    INLINE Vec add_dot(Vec sums, Row row, Index column, const float* x) const {
        const Ints products = (Ints)_mm256_madd_epi16(integers(row, column, 0), load<__m256i>(x)) +
                              (Ints)_mm256_madd_epi16(integers(row, column, 1), load<__m256i>(x + LANES));
        return sums + to_float(products) * (load(x + 2 * LANES) * row.scales[column >> group_shift]);
    }

    INLINE Vec part(Row row, Index column, int p) const {
        const Words pairs = (Words)integers(row, column, p / 2);
        return to_float((Ints)(p % 2 ? pairs & 0xffff0000 : pairs << 16)) * (row.scales[column >> group_shift] * unit);
    }
};
#else
struct GroupedTable4 : Nibbles {
    const float* table;
    GroupedTable4(const Matrix& w) : Nibbles(w), table(w.table) {}
    INLINE Vec part(Row row, Index column, int p) const {
        return look_up(table, codes(row, column, p)) * row.scales[column >> group_shift];
    }
};
#endif

template <class Work>
void with_format(const Matrix& w, Work work) {
    switch (w.kind) {
        case FLOAT32: return work(Float32(w));
        case BFLOAT16: return work(BFloat16(w));
        case FLOAT16: return work(Float16(w));
        case INT8: return work(Int8(w));
        case GROUPED_INT4: return work(GroupedInt4(w));
        case GROUPED_INT8: return work(GroupedInt8(w));
        case GROUPED_TABLE4: return work(GroupedTable4(w));
        case E4M3: return work(GroupedE4M3(w));
        case E5M2: return;  // only for the KV cache
    }
}

constexpr Index cache_bytes(Kind kind) { return kind == FLOAT32 ? 4 : kind == BFLOAT16 ? 2 : 1; }

// Reads `count` values of the KV cache as float32, starting at value number `first`.
inline void read_cache(Kind kind, const char* cache, Index first, Index count, float* to) {
    if (kind == FLOAT32) return (void)std::memcpy(to, cache + 4 * first, 4 * count);
    const Index size = cache_bytes(kind);
    for (Index at = 0; at < count; at += LANES) {
        const char* from = cache + (first + at) * size;
        char last[2 * LANES] = {};
        if (count - at < LANES) from = (const char*)std::memcpy(last, from, (count - at) * size);
        const Vec values = kind == BFLOAT16 ? (Vec)(__builtin_convertvector(load<Halves>(from), Words) << 16)
                           : kind == E4M3   ? e4m3_over_256(from) * 256
                                            : half_to_float(widen_to_halves(from) << 8);
        store_up_to(to + at, values, count - at);
    }
}
