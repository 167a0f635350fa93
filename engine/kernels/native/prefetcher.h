// Prefetching that is spread over a computation. A burst would fill the core's line buffers and stall it.
#pragma once

#include "simd.h"

// Fetches `rows` runs of `width` bytes into L2, in equal shares over `calls` calls of `some`.
class Prefetcher {
    const char *at_, *row_end_;
    Index row_step_, width_, lines_, lines_each_;

  public:
    Prefetcher(const void* first, Index row_step, Index rows, Index width, Index calls)
        : at_((const char*)first), row_end_(at_ + width), row_step_(row_step), width_(width),
          lines_(rows * ceil_div(width, CACHE_LINE)), lines_each_(ceil_div(lines_, calls)) {}

    INLINE void some() {
        for (const Index rest = std::max<Index>(0, lines_ - lines_each_); lines_ > rest; lines_--) {
            __builtin_prefetch(at_, 0, 2);
            if ((at_ += CACHE_LINE) >= row_end_) row_end_ += row_step_, at_ = row_end_ - width_;
        }
    }
};

INLINE void prefetch_for_writing(float* first, Index bytes) {
    UNROLL for (Index at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch((char*)first + at, 1, 2);
}
