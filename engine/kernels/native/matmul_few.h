// y = x W' for a few rows of x. This is memory-bound, so W is read once, in order, and dequantized in registers.
#pragma once

#include "formats.h"
#include "threads.h"

namespace few {

constexpr Index BLOCK_BYTES = 96 << 10;  // bytes of W in one task, few enough to stay in L2 for every tile of x
constexpr Index X_FLOATS = 4096;         // in a tile of x, so that it stays in L1

// Adds the products over `depth` columns to sums[x row * TILE_W + W row]. Meanwhile it prefetches from `ahead`, and
// from the same place in the other streams.
template <int X, int TILE_W, bool DOT, class Format>
INLINE void tile(
    const Format format, const Row (&w)[TILE_W], Index column, const float* x, Index depth, float* sums,
    const char*& ahead, Index ahead_step, Index stream_step
) {
    constexpr int RUN = Format::PARTS * LANES, RUNS = std::max(1, 8 * CACHE_LINE / (RUN * Format::BITS));
    constexpr int STEP = std::min<int>(RUNS * RUN, PADDING);
    Vec acc[round_up(X * TILE_W, LANES)] = {};
    for (Index end = column + depth; column < end; column += STEP, ahead += ahead_step * STEP / PADDING) {
        UNROLL for (int r = 0; r < TILE_W; r++) __builtin_prefetch(ahead + r * stream_step, 0, TILE_W >= 4 ? 3 : 2);
        if constexpr (DOT) {
            UNROLL for (int at = 0; at < STEP; at += RUN, x += X * RUN) {
                UNROLL for (int r = 0; r < TILE_W; r++) {
                    UNROLL for (int i = 0; i < X; i++) {
                        acc[i * TILE_W + r] = format.add_dot(acc[i * TILE_W + r], w[r], column + at, x + i * RUN);
                    }
                }
            }
            continue;
        }
        UNROLL for (int p = 0; p < STEP / LANES; p++, x += X * LANES) {
            Vec weights[TILE_W];
            UNROLL for (int r = 0; r < TILE_W; r++) {
                weights[r] = format.part(w[r], column + p / Format::PARTS * RUN, p % Format::PARTS);
            }
            UNROLL for (int i = 0; i < X; i++) {
                Vec values = in_register(load(x + i * LANES));
                UNROLL for (int r = 0; r < TILE_W; r++) acc[i * TILE_W + r] += values * weights[r];
            }
        }
    }
    UNROLL for (int i = 0; i < X * TILE_W; i += LANES) store(sums + i, load(sums + i) + sum_each(acc + i));
}

// Lays out `count` rows of x in the order in which `tile` reads them.
template <bool DOT, class Format>
void arrange(const Format& format, const float* x, Index x_step, Index count, Index columns, Index padded, float* to) {
    constexpr int RUN = Format::PARTS * LANES;
    for (Index column = 0; column < padded; column += RUN, to += count * RUN) {
        for (Index i = 0; i < count; i++) {
            float run[RUN];
            UNROLL for (int at = 0; at < RUN; at += LANES) {
                store(run + at, load_up_to(x + i * x_step + column + at, columns - column - at));
            }
            if constexpr (DOT) {
                format.round_x(run, to + i * RUN);
                continue;
            }
            UNROLL for (int p = 0; p < Format::PARTS; p++) {
                Vec part;
                UNROLL for (int lane = 0; lane < LANES; lane++) part[lane] = run[Format::place(p, lane)];
                store(to + (p * count + i) * LANES, part);
            }
        }
    }
}

// A tile has up to MOST_X rows of x, and TILE_W of W.
template <int MOST_X, int TILE_W, class Format>
void matmul(const Format& format, const Matrix& w, const float* x, Index x_step, Index m, float* y, int threads) {
    constexpr bool DOT = Format::HAS_DOT && MOST_X <= 2;
    const Index padded = round_up(w.columns, PADDING), x_tiles = ceil_div(m, MOST_X);
    auto first_of = [=](Index x_tile) { return m * x_tile / x_tiles; };
    thread_local Scratch shared;
    float* arranged = shared.floats(m * padded);
    parallel_for(x_tiles, threads, [&](Index t) {
        const Index first = first_of(t), count = first_of(t + 1) - first;
        arrange<DOT>(format, x + first * x_step, x_step, count, w.columns, padded, arranged + first * padded);
    });

    // A core reads several distant streams faster than one, so a tile takes a row from each of TILE_W parts of W.
    const Index stream = ceil_div(w.rows, TILE_W), stream_step = stream * w.row_bytes;
    const Index block = std::max<Index>(m > 1 ? 4 : 1, BLOCK_BYTES / (TILE_W * w.row_bytes));
    const Index pieces = MOST_X <= 2 ? 1 : ceil_div(padded * MOST_X, X_FLOATS);
    const Index depth = round_up(ceil_div(padded, pieces), PADDING);
    // If a block takes several passes, prefetching the next block is spread evenly over all of them.
    const Index lead = x_tiles * pieces > 1 ? block * w.row_bytes : 12 * CACHE_LINE;
    const Index ahead_step = ceil_div(PADDING * Format::BITS / 8, x_tiles);
    constexpr Index SUMS = round_up(MOST_X * TILE_W, LANES);
    parallel_for(ceil_div(stream, block), threads, [&](Index task) {
        const Index top = task * block, height = std::min(block, stream - top);
        thread_local Scratch own;
        float* sums = own.floats(x_tiles * height * SUMS);
        std::fill_n(sums, x_tiles * height * SUMS, 0.0f);
        const char* ahead = w.row(top).data + lead;
        for (Index column = 0; column < padded; column += depth) {
            const Index length = std::min(depth, padded - column);
            for (Index t = 0; t < x_tiles; t++) {
                with_constant<MOST_X>(first_of(t + 1) - first_of(t), [&](auto count) {
                    const float* from = arranged + first_of(t) * padded + column * count;
                    const char* next = ahead;
                    for (Index r = 0; r < height; r++) {
                        Row rows[TILE_W];
                        UNROLL for (int i = 0; i < TILE_W; i++) rows[i] = w.row(i * stream + top + r);
                        float* to = sums + (t * height + r) * SUMS;
                        tile<count, TILE_W, DOT>(format, rows, column, from, length, to, next, ahead_step, stream_step);
                    }
                    ahead = next;
                });
            }
        }
        for (Index t = 0; t < x_tiles; t++) {
            for (Index first = first_of(t), count = first_of(t + 1) - first, i = 0; i < count * TILE_W; i++) {
                const float* from = sums + t * height * SUMS + i;
                const Index start = i % TILE_W * stream + top, end = std::min(start + height, w.rows);
                float* to = y + (first + i / TILE_W) * w.rows;
                for (Index n = start; n < end; n++, from += SUMS) {
                    to[n] = *from * (w.scales ? w.scales[n] : 1) + (w.bias ? w.bias[n] : 0);
                }
            }
        }
    });
}

}  // namespace few
