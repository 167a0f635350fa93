// y = x W' for many rows of x. Arithmetic is the cost. A block of W is laid out once in L2, as panels whose columns
// are rows of W, and every row of x passes over it.
#pragma once

#include "formats.h"
#include "threads.h"
#include "tile.h"

namespace many {

constexpr Index BLOCK_BYTES = 192 << 10;
constexpr Index LEAST_ROWS = 8 * TILE_ROWS;  // of x in a task, to pay for laying out the block

// Columns [column, column + depth) of LANES rows of W, transposed.
template <class Format>
void lay_out_floats(const Matrix& w, Index top, Index column, Index depth, float* to) {
    const Format format(w);
    Row from[LANES];
    UNROLL for (int i = 0; i < LANES; i++) from[i] = w.row(top + i);
    for (Index k = 0; k < depth; k += Format::PARTS * LANES) {
        UNROLL for (int p = 0; p < Format::PARTS; p++) {
            Vec rows[LANES];
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = format.part(from[i], column + k, p);
            transpose(rows);
            UNROLL for (int i = 0; i < LANES; i++) store(to + (k + Format::place(p, i)) * PANEL, rows[i]);
        }
    }
}

// An `Arithmetic` for `matmul`: W widened to float32.
struct Floats {
    static constexpr int PER_WORD = 1;
    static constexpr Index MOST_DEPTH = 512, DEPTH_UNIT = PADDING;
    const float* x;
    Index x_step, columns;
    Index bits;  // of a weight
    decltype(&lay_out_floats<Float32>) lay_out;

    const void* x_at(Index row, Index column) const { return x + row * x_step + column; }

    template <int ROWS>
    INLINE void tile(Vec (&sums)[ROWS][TILE_VECTORS], Index row, Index column, const float* panel, Index depth) const {
        accumulate(sums, x + row * x_step + column, x_step, 1, panel, std::min(depth, columns - column));
    }
};

// Fetches some rows into L2, a few lines at a time, between tiles.
class Fetcher {
    const char* row_;
    Index row_step_, rows_, width_, lines_each_, at_ = 0;

  public:
    Fetcher(const void* first, Index row_step, Index rows, Index width, Index calls)
        : row_((const char*)first), row_step_(row_step), rows_(rows), width_(width),
          lines_each_(ceil_div(rows * ceil_div(width, CACHE_LINE), calls)) {}

    INLINE void some() {
        for (Index i = 0; i < lines_each_ && rows_ > 0; i++) {
            __builtin_prefetch(row_ + at_, 0, 2);
            if ((at_ += CACHE_LINE) >= width_) at_ = 0, row_ += row_step_, rows_--;
        }
    }
};

template <int ROWS, class Arithmetic>
__attribute__((noinline)) void tile(
    const Arithmetic& how, const Matrix& w, Index row, Index top, Index column, Index depth, const float* panel,
    float* y
) {
    float* out = y + row * w.rows + top;
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int at = 0; at < PANEL; at += CACHE_LINE / 4) __builtin_prefetch(out + r * w.rows + at, 1);
    }
    Vec sums[ROWS][TILE_VECTORS] = {};
    how.tile(sums, row, column, panel, depth);
    if (!w.scales && column && top + PANEL <= w.rows) {
        const Index step = w.rows;
        FOR_TILE(ROWS) store(out + r * step + v * LANES, load(out + r * step + v * LANES) + sums[r][v]);
        return;
    }
    float results[ROWS][PANEL];
    FOR_TILE(ROWS) store(results[r] + v * LANES, sums[r][v]);
    for (Index at = 0, left = w.rows - top; at < PANEL && left > 0; at += LANES, left -= LANES) {
        Vec scale = w.scales ? load_up_to(w.scales + top + at, left) : splat(1);
        Vec bias = w.bias ? load_up_to(w.bias + top + at, left) : Vec{};
        for (int r = 0; r < ROWS; r++) {
            float* to = out + r * w.rows + at;
            store_up_to(to, load(results[r] + at) * scale + (column ? load_up_to(to, left) : bias), left);
        }
    }
}

template <class Arithmetic>
void matmul(const Arithmetic& how, const Matrix& w, Index m, float* y, int threads) {
    const Index padded = round_up(w.columns, PADDING), panels = ceil_div(w.rows, PANEL);
    const Index depth = round_up(ceil_div(padded, ceil_div(padded, how.MOST_DEPTH)), how.DEPTH_UNIT);
    const Index panel_floats = depth / how.PER_WORD * PANEL;
    const Index most_panels = std::max<Index>(1, BLOCK_BYTES / (4 * panel_floats));
    const Index blocks = std::min(panels, round_up(ceil_div(panels, most_panels), threads));
    const Index bands = std::clamp<Index>(ceil_div(threads, blocks), 1, ceil_div(m, LEAST_ROWS));
    const Index band = round_up(ceil_div(m, bands), TILE_ROWS);

    parallel_for(bands * blocks, threads, [&](Index task) {
        const Index block = task % blocks, first_row = task / blocks * band, end_row = std::min(m, first_row + band);
        const Index top = panels * block / blocks * PANEL, bottom = panels * (block + 1) / blocks * PANEL;
        const Index count = (bottom - top) / PANEL, tiles = count * ceil_div(end_row - first_row, TILE_ROWS);
        thread_local Scratch own;
        float* laid_out = own.floats(count * panel_floats);
        for (Index column = 0; column < padded && tiles > 0; column += depth) {
            const Index length = std::min(depth, padded - column);
            for (Index r = 0; r < bottom - top; r += LANES) {
                how.lay_out(w, top + r, column, length, laid_out + r / PANEL * panel_floats + r % PANEL);
            }
            const bool last = column + depth >= padded;
            const char* next = last ? w.row(bottom).data : w.row(top).data + (column + depth) * how.bits / 8;
            Fetcher weights(next, w.row_bytes, bottom - top, depth * how.bits / 8, tiles);
            for (Index row = first_row; row < end_row; row += TILE_ROWS) {
                const char* start = (const char*)how.x_at(row + TILE_ROWS, column);
                Index x_step = (const char*)how.x_at(row + TILE_ROWS + 1, column) - start;
                Fetcher inputs(start, x_step, TILE_ROWS, 4 * length / how.PER_WORD, count);
                with_constant<TILE_ROWS>(end_row - row, [&](auto rows) {
                    for (Index p = 0; p < count; p++) {
                        weights.some();
                        inputs.some();
                        tile<rows>(how, w, row, top + p * PANEL, column, length, laid_out + p * panel_floats, y);
                    }
                });
            }
        }
    });
}

}  // namespace many
