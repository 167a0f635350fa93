// y = x W' for many rows of x. This is compute-bound. A block of W is transposed once into panels that stay in L2, and
// every row of x passes over it. x is packed first, so that a tile's rows are one contiguous stream.
//
// An `Arithmetic` is the number format: `Floats` or `Integers`. It works in steps of STEP columns. For one step, a tile
// of x takes STEP_WORDS words of 32 bits. A panel holds PER_WORD weights in each word.
#pragma once

#include <unistd.h>

#include "formats.h"
#include "prefetcher.h"
#include "threads.h"
#include "tile.h"

namespace many {

constexpr Index PACKED_BYTES = 32 << 20;     // bounds the copy of x
constexpr Index LEAST_ROWS = 8 * TILE_ROWS;  // the fewest rows of x in a task that repay laying out the block
// A thread's last tasks have about this many rows of x and of W.
constexpr Index TAIL_ROWS = 256, TAIL_WIDTH = 64;

// A block takes 3/8 of L2. The rest is for prefetching the next block, and for x and y as they stream through.
inline Index block_bytes() {
    Index level_2 = 0;
#if defined(_SC_LEVEL2_CACHE_SIZE)
    static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
    level_2 = reported;
#endif
    return std::clamp<Index>(level_2, 512 << 10, 2 << 20) * 3 / 8;
}

// Columns [column, column + depth) of LANES rows of W, transposed.
template <class Format>
void lay_out_floats(const Matrix& w, Index top, Index column, Index depth, float* to) {
    const Format format(w);
    Row from[LANES];
    UNROLL for (int i = 0; i < LANES; i++) from[i] = w.row(top + i);
    for (Index k = 0; k < depth; k += Format::PARTS * LANES) {
        Vec rows[LANES];
        if constexpr (std::is_same_v<Format, BFloat16>) {  // transposing pairs takes half the shuffles
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = load(from[i].data + 2 * (column + k));
            transpose(rows);
            UNROLL for (int i = 0; i < 2 * LANES; i++) store(to + (k + i) * PANEL, format.half_of(rows[i / 2], i % 2));
            continue;
        }
        UNROLL for (int p = 0; p < Format::PARTS; p++) {
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = format.part(from[i], column + k, p);
            transpose(rows);
            UNROLL for (int i = 0; i < LANES; i++) store(to + (k + Format::place(p, i)) * PANEL, rows[i]);
        }
    }
}

// The `Arithmetic` that converts W to float32.
struct Floats {
    static constexpr Index PER_WORD = 1, STEP = 32, STEP_WORDS = TILE_ROWS * STEP, MOST_DEPTH = 512;
    Index bits;  // of a weight
    decltype(&lay_out_floats<Float32>) lay_out;

    // Packs one step of row `r` of a tile. Only the first `count` columns exist.
    static INLINE void pack(const float* from, Index count, int r, float* to) {
        UNROLL for (int at = 0; at < STEP; at += LANES) store(to + r * STEP + at, load_up_to(from + at, count - at));
    }

    template <int ROWS>
    static INLINE void step(Vec (&sums)[ROWS][TILE_VECTORS], const float* x, const float* panel, Index) {
        accumulate<ROWS, true>(sums, x, STEP, 1, panel, STEP);
    }
};

// Adds the products over `depth` columns from `column` on to a tile of y, whose first result is at `out`.
template <int ROWS, class Arithmetic>
__attribute__((noinline)) void tile(
    const Matrix& w, Index top, Index column, Index depth, const float* x, const float* panel, float* out,
    Prefetcher& next_inputs, Prefetcher& next_weights
) {
    constexpr Index STEP = Arithmetic::STEP, PANEL_STEP = STEP / Arithmetic::PER_WORD * PANEL;
    const Index out_step = w.rows;
    Vec sums[ROWS][TILE_VECTORS] = {};
    for (Index i = 0; i * STEP < depth; i++, x += Arithmetic::STEP_WORDS, panel += PANEL_STEP) {
        if (i < ROWS) prefetch_for_writing(out + i * out_step, 4 * PANEL);
        next_inputs.some();
        next_weights.some();
        Arithmetic::step(sums, x, panel, depth - i * STEP);
    }
    if (top + PANEL <= w.rows) {
        if (const float* scales = w.scales) FOR_TILE(ROWS) sums[r][v] *= load(scales + top + v * LANES);
        if (const float* before = column ? out : w.bias ? w.bias + top : nullptr) {
            const Index step = column ? out_step : 0;
            FOR_TILE(ROWS) sums[r][v] += load(before + r * step + v * LANES);
        }
        FOR_TILE(ROWS) store(out + r * out_step + v * LANES, sums[r][v]);
        return;
    }
    float results[ROWS][PANEL];
    FOR_TILE(ROWS) store(results[r] + v * LANES, sums[r][v]);
    for (Index at = 0, left = w.rows - top; left > 0; at += LANES, left -= LANES) {
        Vec scale = w.scales ? load_up_to(w.scales + top + at, left) : splat(1);
        Vec bias = w.bias ? load_up_to(w.bias + top + at, left) : Vec{};
        for (int r = 0; r < ROWS; r++) {
            float* to = out + r * out_step + at;
            store_up_to(to, load(results[r] + at) * scale + (column ? load_up_to(to, left) : bias), left);
        }
    }
}

// Some panels of W, and some tiles of x.
struct Task {
    Index first_panel, panels, first_tile, end_tile;
};

// Each thread's share of the panels is cut into ever smaller tasks, so that one that ends early can help another.
inline std::vector<Task> plan(Index panels, Index most_panels, Index m, int threads) {
    std::vector<Task> tasks;
    const Index tiles = ceil_div(m, TILE_ROWS), shares = std::min<Index>(threads, panels);
    const Index for_idle_threads = std::min(ceil_div(threads, panels), ceil_div(m, LEAST_ROWS));
    for (Index share = 0; share < shares; share++) {
        for (Index first = panels * share / shares, end = panels * (share + 1) / shares; first < end;) {
            const Index left = end - first;
            const Index count = std::min({left, most_panels, std::max(TAIL_WIDTH / PANEL, left * 2 / 3)});
            const Index bands = count < left ? 1 : std::max(for_idle_threads, m / TAIL_ROWS);
            for (Index i = 0; i < bands; i++) {
                tasks.push_back({first, count, tiles * i / bands, tiles * (i + 1) / bands});
            }
            first += count;
        }
    }
    return tasks;
}

template <class Arithmetic>
void multiply_packed(
    const Arithmetic& how, const Matrix& w, const float* x, Index tile_words, Index m, float* y, int threads
) {
    constexpr Index STEP = Arithmetic::STEP, STEP_WORDS = Arithmetic::STEP_WORDS;
    const Index padded = round_up(w.columns, PADDING);
    const Index depth = round_up(ceil_div(padded, ceil_div(padded, how.MOST_DEPTH)), std::max(STEP, PADDING));
    const Index panel_words = depth / how.PER_WORD * PANEL;
    const Index most_panels = std::max<Index>(1, block_bytes() / (4 * panel_words));
    const std::vector<Task> tasks = plan(ceil_div(w.rows, PANEL), most_panels, m, threads);

    parallel_for(tasks.size(), threads, [&](Index number) {
        const Task &task = tasks[number], &following = tasks[(number + 1) % tasks.size()];
        const Index top = task.first_panel * PANEL;
        thread_local Scratch own;
        float* laid_out = own.floats(task.panels * panel_words);
        for (Index column = 0; column < padded; column += depth) {
            const Index length = std::min(depth, padded - column), steps = ceil_div(length, STEP);
            for (Index r = 0; r < task.panels * PANEL; r += LANES) {
                how.lay_out(w, top + r, column, length, laid_out + r / PANEL * panel_words + r % PANEL);
            }
            const bool last = column + depth >= padded;
            const Task& next = last ? following : task;
            const Index next_column = last ? 0 : column + depth;
            Prefetcher weights(
                w.row(next.first_panel * PANEL).data + next_column * how.bits / 8, w.row_bytes, next.panels * PANEL,
                std::min(depth, padded - next_column) * how.bits / 8,
                (task.end_tile - task.first_tile) * task.panels * steps
            );
            for (Index t = task.first_tile; t < task.end_tile; t++) {
                const float* from = x + t * tile_words + column / STEP * STEP_WORDS;
                const float* after = t + 1 < task.end_tile
                                         ? from + tile_words
                                         : x + next.first_tile * tile_words + next_column / STEP * STEP_WORDS;
                Prefetcher inputs(after, 0, 1, 4 * steps * STEP_WORDS, task.panels * steps);
                with_constant<TILE_ROWS>(m - t * TILE_ROWS, [&](auto rows) {
                    for (Index p = 0; p < task.panels; p++) {
                        const float* panel = laid_out + p * panel_words;
                        float* out = y + t * TILE_ROWS * w.rows + top + p * PANEL;
                        tile<rows, Arithmetic>(w, top + p * PANEL, column, length, from, panel, out, inputs, weights);
                    }
                });
            }
        }
    });
}

inline float* room_for_x(Index words) {
    thread_local Scratch shared;
    return shared.floats(words);
}

template <class Arithmetic>
void matmul(const Arithmetic& how, const Matrix& w, const float* x, Index x_step, Index m, float* y, int threads) {
    constexpr Index STEP = Arithmetic::STEP, STEP_WORDS = Arithmetic::STEP_WORDS;
    const Index steps = ceil_div(round_up(w.columns, PADDING), STEP), tile_words = steps * STEP_WORDS;
    const Index tiles = ceil_div(m, TILE_ROWS);
    const Index band = ceil_div(tiles, ceil_div(4 * tiles * tile_words, PACKED_BYTES)) * TILE_ROWS;
    float* packed = room_for_x(band / TILE_ROWS * tile_words);
    for (Index first = 0; first < m; first += band) {
        const Index count = std::min(band, m - first);
        for_each_row(count, w.columns, threads, [&](Index row) {
            const float* from = x + (first + row) * x_step;
            float* to = packed + row / TILE_ROWS * tile_words;
            for (Index i = 0; i < steps; i++) {
                how.pack(from + i * STEP, w.columns - i * STEP, row % TILE_ROWS, to + i * STEP_WORDS);
            }
        });
        multiply_packed(how, w, packed, tile_words, count, y + first * w.rows, threads);
    }
}

}  // namespace many
