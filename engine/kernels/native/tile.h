// The inner loop of every large float matmul: a tile of sums that fills the registers.
#pragma once

#include "simd.h"

constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, PANEL = TILE_VECTORS * LANES;

#define FOR_TILE(ROWS) UNROLL for (int r = 0; r < (ROWS); r++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

// A panel streams from L2 faster than the processor's own prefetcher brings it.
INLINE void prefetch_panel(const float* row) {
    UNROLL for (int at = 0; at < PANEL; at += CACHE_LINE / 4) __builtin_prefetch(row + 8 * PANEL + at);
}

// sums[r][c] += a[r * row_step + k * depth_step] * panel[k * PANEL + c], over k < depth.
template <int ROWS, bool PREFETCH = false>
INLINE void accumulate(
    Vec (&sums)[ROWS][TILE_VECTORS], const float* a, Index row_step, Index depth_step, const float* panel, Index depth
) {
    _Pragma("GCC unroll 4") for (Index k = 0; k < depth; k++, a += depth_step, panel += PANEL) {
        Vec b[TILE_VECTORS];
        if constexpr (PREFETCH) prefetch_panel(panel);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) b[v] = load(panel + v * LANES);
        FOR_TILE(ROWS) sums[r][v] += a[r * row_step] * b[v];
    }
}
