// The gated delta rule for one value head: one token at a time for decode, and a block at a time for prefill.
//
// The state's columns do not depend on each other, so both forms work on one strip of PANEL columns after another.
#pragma once

#include "tile.h"

namespace delta {

// A block takes three multiply-adds for each token and value of the state, in the matmul's tiles. A recurrence takes
// four operations, a load and a store, and is slower on an Ice Lake even with its strip in L1. The work among a block's
// tokens grows with the square of their number, so blocks are small.
constexpr Index BLOCK = 2 * TILE_ROWS;

struct State {
    float* values;
    Index row_step, strip_step;

    float* strip(Index column) const { return values + column / PANEL * strip_step; }
};

// Up to BLOCK tokens. Each token's values are replaced by what its query reads.
struct Tokens {
    const float *q, *k;
    float* v;
    Index step, count, key_size, value_size;
    float beta[BLOCK], decay[BLOCK];
};

// A row of a strip, of which only the first `width` columns exist.
struct Row {
    Vec parts[TILE_VECTORS] = {};

    Row() = default;
    INLINE Row(const float* from, Index width = PANEL) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) parts[v] = load_up_to(from + v * LANES, width - v * LANES);
    }
    INLINE void write(float* to, Index width = PANEL) const {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) store_up_to(to + v * LANES, parts[v], width - v * LANES);
    }
    INLINE Row& scale(float factor) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) parts[v] *= factor;
        return *this;
    }
    INLINE Row& add(float factor, const Row& other) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) parts[v] += factor * other.parts[v];
        return *this;
    }
};

// The second pass finds the strip in the cache, so memory is read once and written once. Meanwhile the two passes fetch
// as many bytes as the strip has, starting at `ahead`.
INLINE void step_strip(const Tokens& token, Index column, Index width, State from, State to, const float* ahead) {
    auto fetch = [&] {
        UNROLL for (int at = 0; at < PANEL / 2; at += CACHE_LINE / 4) __builtin_prefetch(ahead + at, 0, 2);
        ahead += PANEL / 2;
    };
    const float *q = token.q, *k = token.k, *before = from.strip(column), decay = token.decay[0];
    const Index key_size = token.key_size;
    float* after = to.strip(column);
    Row recalled, read;
    for (Index i = 0; i < key_size; i++) {
        fetch();
        recalled.add(k[i], Row(before + i * from.row_step, width));
    }
    const Row written = Row(token.v + column, width).add(-decay, recalled).scale(token.beta[0]);
    for (Index i = 0; i < key_size; i++) {
        fetch();
        const Row row = Row(before + i * from.row_step, width).scale(decay).add(k[i], written);
        row.write(after + i * to.row_step, width);
        read.add(q[i], row);
    }
    read.write(token.v + column, width);
}

// Advances by one token. `to` may be `from`. `next` is the state that will be needed after this one.
__attribute__((noinline)) inline void step(const Tokens& token, State from, State to, const float* next) {
    for (Index c = 0; c < token.value_size; c += PANEL, next += token.key_size * PANEL) {
        if (c + PANEL <= token.value_size) {
            step_strip(token, c, PANEL, from, to, next);
        } else {
            step_strip(token, c, token.value_size - c, from, to, next);
        }
    }
}

// The dot products of a block's keys and queries with the keys up to their own. Value heads of one key head share them.
struct Overlaps {
    float keys[BLOCK][round_up(BLOCK, LANES)], queries[BLOCK][round_up(BLOCK, LANES)];

    void compute(const float* q, const float* k, Index step, Index count, Index size) {
        for (Index t = 0; t < count; t++) {
            for (Index first = 0; first <= t; first += LANES) {
                store(keys[t] + first, dots(k + t * step, k + first * step, step, t + 1 - first, size));
                store(queries[t] + first, dots(q + t * step, k + first * step, step, t + 1 - first, size));
            }
        }
    }

    // Lane j is the dot product of x and row j, for the first `count` rows.
    static Vec dots(const float* x, const float* rows, Index step, Index count, Index size) {
        Vec sums[LANES] = {};
        for (Index c = 0; c < size; c += LANES) {
            const Vec part = load_up_to(x + c, size - c);
            UNROLL for (int j = 0; j < LANES; j++) {
                if (j < count) sums[j] += part * load_up_to(rows + j * step + c, size - c);
            }
        }
        return sum_each(sums);
    }
};

// Advances by a block (arXiv:2412.06464). The state's strips must be dense and padded to whole tiles, and q and k must
// have room for BLOCK tokens. Whatever the padding holds stays in the padding. `fetch` is called for each tile.
template <class Fetch>
INLINE void advance_block(const Tokens& tokens, const Overlaps& overlaps, State state, Fetch fetch) {
    const Index count = tokens.count, key_size = tokens.key_size, step = tokens.step;
    // How much is left at token t of the old state, and of token j's write. Products of decays cannot overflow.
    float kept[BLOCK], left[BLOCK][BLOCK];
    for (Index t = 0; t < count; t++) {
        kept[t] = tokens.decay[t] * (t ? kept[t - 1] : 1);
        for (Index j = 0; j < t; j++) left[t][j] = tokens.decay[t] * left[t - 1][j];
        left[t][t] = 1;
    }
    for (Index column = 0; column < tokens.value_size; column += PANEL) {
        const Index width = tokens.value_size - column;
        float* strip = state.strip(column);
        alignas(CACHE_LINE) float writes[BLOCK * PANEL], reads[BLOCK * PANEL];
        for (auto [x, products] : {std::pair{tokens.k, +writes}, std::pair{tokens.q, +reads}}) {
            for (Index t = 0; t < count; t += TILE_ROWS) {
                Vec sums[TILE_ROWS][TILE_VECTORS] = {};
                accumulate(sums, x + t * step, step, 1, strip, key_size);
                FOR_TILE(TILE_ROWS) store(products + (t + r) * PANEL + v * LANES, sums[r][v]);
            }
        }
        for (Index t = 0; t < count; t++) {
            float* value = tokens.v + t * step + column;
            Row written = Row(value, width).add(-kept[t], writes + t * PANEL);
            Row read = Row(reads + t * PANEL).scale(kept[t]);
            for (Index j = 0; j < t; j++) {
                const Row earlier(writes + j * PANEL);
                written.add(-left[t][j] * overlaps.keys[t][j], earlier);
                read.add(left[t][j] * overlaps.queries[t][j], earlier);
            }
            written.scale(tokens.beta[t]).write(writes + t * PANEL);
            read.add(overlaps.queries[t][t], written).write(value, width);
        }
        for (Index t = 0; t < count; t++) Row(writes + t * PANEL).scale(left[count - 1][t]).write(writes + t * PANEL);
        for (Index i = 0; i < key_size; i += TILE_ROWS, strip += TILE_ROWS * PANEL) {
            fetch();
            Vec sums[TILE_ROWS][TILE_VECTORS];
            FOR_TILE(TILE_ROWS) sums[r][v] = load(strip + r * PANEL + v * LANES) * kept[count - 1];
            accumulate(sums, tokens.k + i, 1, step, writes, count);
            FOR_TILE(TILE_ROWS) store(strip + r * PANEL + v * LANES, sums[r][v]);
        }
    }
}

}  // namespace delta
