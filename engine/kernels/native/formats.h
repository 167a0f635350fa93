// How weights are stored. A format turns a run of PARTS * LANES weights of one row into PARTS vectors of floats, in
// whatever order is cheapest: lane i of part p is weight PARTS * i + p.
#pragma once

#include "simd.h"

enum Kind : Index { FLOAT32, BFLOAT16, FLOAT16, INT8 };

// Mirrored by `Matrix` in library.py.
struct Matrix {
    Kind kind;
    Index rows, columns;
    Index row_bytes;  // rows are padded with zeros to a multiple of PADDING weights
    const char* data;
    const float* scales;  // one for each row, or null
    const float* bias;    // likewise

    // A tile may hang over the last row. It reads that one again, and its results there are dropped.
    const char* row(Index index) const { return data + std::min(index, rows - 1) * row_bytes; }
};

constexpr Index PADDING = 64;

struct Float32 {
    static constexpr int PARTS = 1, BITS = 32;
    static INLINE Vec part(const char* row, Index column, int) { return load(row + 4 * column); }
};

struct BFloat16 {
    static constexpr int PARTS = 2, BITS = 16;
    static INLINE Vec part(const char* row, Index column, int odd) {
        Words pairs = load<Words>(row + 2 * column);
        return (Vec)(odd ? pairs & 0xffff0000 : pairs << 16);
    }
};

struct Float16 {
    static constexpr int PARTS = 1, BITS = 16;
    static INLINE Vec part(const char* row, Index column, int) { return half_to_float((const uint16_t*)row + column); }
};

struct Int8 {
    static constexpr int PARTS = 1, BITS = 8;
    static INLINE Vec part(const char* row, Index column, int) { return to_float(widen((const int8_t*)row + column)); }
};

template <class Work>
void with_format(Kind kind, Work work) {
    switch (kind) {
        case FLOAT32: return work(Float32{});
        case BFLOAT16: return work(BFloat16{});
        case FLOAT16: return work(Float16{});
        case INT8: return work(Int8{});
    }
}
