// y = x W' for a few rows of x. Reading W is the cost, so it is read once, in order, and widened in registers.
#pragma once

#include "formats.h"
#include "threads.h"

namespace few {

constexpr int MOST_X = 4;                               // rows of x in a tile
constexpr int TILE_W = REGISTERS == 32 ? 6 : 3;         // and of W
constexpr Index BLOCK_BYTES = 48 << 10;                 // of W in a task: it stays in L2 for every tile of x
constexpr Index MOST_DEPTH = 1024;                      // so that a tile of x stays in L1

// Adds the products over `depth` columns to sums[x row * sums_step + W row]. Meanwhile it fetches from `ahead`.
template <class Format, int X>
INLINE void tile(
    const char* const (&w)[TILE_W], Index column, const float* x, Index depth, float* sums, Index sums_step,
    const char*& ahead, Index ahead_step
) {
    constexpr int RUN = Format::PARTS * LANES, RUN_LINES = ceil_div(TILE_W * RUN * Format::BITS / 8, CACHE_LINE);
    Vec acc[round_up(X * TILE_W, LANES)] = {};
    for (Index end = column + depth; column < end; column += RUN, ahead += ahead_step) {
        UNROLL for (int line = 0; line < RUN_LINES; line++) __builtin_prefetch(ahead + line * CACHE_LINE, 0, 2);
        UNROLL for (int p = 0; p < Format::PARTS; p++, x += X * LANES) {
            Vec weights[TILE_W];
            UNROLL for (int r = 0; r < TILE_W; r++) weights[r] = Format::part(w[r], column, p);
            UNROLL for (int i = 0; i < X; i++) {
                Vec values = load(x + i * LANES);
                UNROLL for (int r = 0; r < TILE_W; r++) acc[i * TILE_W + r] += values * weights[r];
            }
        }
    }
    float totals[round_up(X * TILE_W, LANES)];
    UNROLL for (int i = 0; i < X * TILE_W; i += LANES) store(totals + i, sum_each(acc + i));
    UNROLL for (int i = 0; i < X; i++) {
        UNROLL for (int r = 0; r < TILE_W; r++) sums[i * sums_step + r] += totals[i * TILE_W + r];
    }
}

// Lays out `count` rows of x in the order in which `tile` reads them.
template <class Format>
void arrange(const float* x, Index x_step, Index count, Index columns, Index padded, float* to) {
    constexpr int RUN = Format::PARTS * LANES;
    for (Index column = 0; column < padded; column += RUN, to += count * RUN) {
        for (Index i = 0; i < count; i++) {
            float run[RUN];
            UNROLL for (int at = 0; at < RUN; at += LANES) {
                store(run + at, load_up_to(x + i * x_step + column + at, columns - column - at));
            }
            UNROLL for (int p = 0; p < Format::PARTS; p++) {
                Vec part;
                UNROLL for (int lane = 0; lane < LANES; lane++) part[lane] = run[Format::PARTS * lane + p];
                store(to + (p * count + i) * LANES, part);
            }
        }
    }
}

template <class Format>
void matmul(const Matrix& w, const float* x, Index x_step, Index m, float* y, int threads) {
    constexpr int RUN = Format::PARTS * LANES;
    const Index padded = round_up(w.columns, PADDING), x_tiles = ceil_div(m, MOST_X);
    auto first_of = [=](Index x_tile) { return m * x_tile / x_tiles; };
    thread_local Scratch shared;
    float* arranged = shared.floats(m * padded);
    parallel_for(x_tiles, threads, [&](Index t) {
        const Index first = first_of(t), count = first_of(t + 1) - first;
        arrange<Format>(x + first * x_step, x_step, count, w.columns, padded, arranged + first * padded);
    });

    const Index block = TILE_W * std::max<Index>(m > 1 ? 4 : 1, BLOCK_BYTES / (TILE_W * w.row_bytes));
    const Index pieces = ceil_div(padded * std::min<Index>(m, MOST_X), MOST_DEPTH * MOST_X);
    const Index depth = round_up(ceil_div(padded, pieces), PADDING);
    // With several passes through a block, the next one arrives evenly over them all. With one, a page is lead enough.
    const Index lead = x_tiles * pieces > 1 ? block : TILE_W * ceil_div(4096, TILE_W * w.row_bytes);
    const Index ahead_step = ceil_div(TILE_W * RUN * Format::BITS / 8, x_tiles);
    parallel_for(ceil_div(w.rows, block), threads, [&](Index task) {
        const Index top = task * block, height = std::min(block, w.rows - top);
        thread_local Scratch own;
        float* sums = own.floats(m * block);
        std::fill_n(sums, m * block, 0.0f);
        const char* ahead = w.row(top + lead);
        for (Index column = 0; column < padded; column += depth) {
            const Index length = std::min(depth, padded - column);
            for (Index t = 0; t < x_tiles; t++) {
                const Index first = first_of(t);
                with_constant<MOST_X>(first_of(t + 1) - first, [&](auto count) {
                    const float* from = arranged + first * padded + column * count;
                    float* to = sums + first * block;
                    const char* next = ahead;
                    for (Index r = 0; r < height; r += TILE_W) {
                        const char* rows[TILE_W];
                        UNROLL for (int i = 0; i < TILE_W; i++) rows[i] = w.row(top + r + i);
                        tile<Format, count>(rows, column, from, length, to + r, block, next, ahead_step);
                    }
                    ahead = next;
                });
            }
        }
        for (Index i = 0; i < m; i++) {
            for (Index r = 0; r < height; r += LANES) {
                Vec value = load_up_to(sums + i * block + r, height - r);
                if (w.scales) value *= load_up_to(w.scales + top + r, height - r);
                if (w.bias) value += load_up_to(w.bias + top + r, height - r);
                store_up_to(y + i * w.rows + top + r, value, height - r);
            }
        }
    });
}

}  // namespace few
