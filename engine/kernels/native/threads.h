// Sharing work among torch's own OpenMP threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <vector>

#include "simd.h"

// Calls work(task) for each task. A thread takes its own run of tasks in order, so that it reads memory in one stream,
// and then steals from the others, because the server's other processes often take a core away for a while.
template <class Work>
void parallel_for(Index tasks, int threads, Work work) {
    if (threads < 2 || tasks < 2) {
        for (Index task = 0; task < tasks; task++) work(task);
        return;
    }
    struct alignas(CACHE_LINE) Run {
        std::atomic<Index> next;
        Index end;
    };
    std::vector<Run> runs(threads);
    for (int i = 0; i < threads; i++) {
        runs[i].next.store(tasks * i / threads, std::memory_order_relaxed);
        runs[i].end = tasks * (i + 1) / threads;
    }
#pragma omp parallel num_threads(threads)
    for (int i = 0; i < threads; i++) {
        Run& run = runs[(omp_get_thread_num() + i) % threads];
        while (run.next.load(std::memory_order_relaxed) < run.end) {
            Index task = run.next.fetch_add(1, std::memory_order_relaxed);
            if (task < run.end) work(task);
        }
    }
}

// Calls work(row) for each row, in tasks that are large enough to be worth waking a thread.
template <class Work>
void for_each_row(Index rows, Index width, int threads, Work work) {
    Index step = ceil_div(16384, std::max<Index>(1, width));
    parallel_for(ceil_div(rows, step), threads, [&](Index task) {
        for (Index row = task * step; row < std::min(rows, (task + 1) * step); row++) work(row);
    });
}

// Aligned scratch memory for a `thread_local`. It never shrinks, and its contents are lost when it grows.
class Scratch {
    struct alignas(CACHE_LINE) Line {
        float values[CACHE_LINE / 4];
    };
    std::vector<Line> lines_;

  public:
    float* floats(Index count) {
        size_t wanted = ceil_div(4 * count, CACHE_LINE);
        if (lines_.size() < wanted) {
            lines_ = std::vector<Line>();  // or both would be held at once
            lines_.resize(wanted);
        }
        return reinterpret_cast<float*>(lines_.data());
    }
};
