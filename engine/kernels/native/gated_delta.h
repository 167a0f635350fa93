// A Gated DeltaNet layer between its matmuls: the convolution, the delta rule and the gated norm.
#pragma once

#include "delta_rule.h"
#include "elementwise.h"
#include "prefetcher.h"
#include "threads.h"

namespace delta {

constexpr int32_t FRESH = -1, CONTINUED = -2, DISCARDED = -1;  // as in types.py

struct Problem {
    const float *qkvz, *ba;
    Index qkvz_step, ba_step;  // strides between tokens
    const float *conv, *rate, *dt_bias, *norm;
    float eps;
    float *conv_states, *states;
    Index conv_state_step, state_step;  // strides between slots
    Index key_heads, heads, key_size, value_size, history;
    Index chunks;
    const int32_t *query_starts, *sources, *targets;
    float* out;

    Index group() const { return heads / key_heads; }
    Index channels() const { return 2 * key_heads * key_size + heads * value_size; }
};

// One key head and its value heads over one run of chunks. Nothing else touches their part of the run's conv state.
class Task {
    const Problem& p_;
    const Index key_head_, width_, state_size_;
    // Each token's own channels are its query, its key and its values, side by side.
    float* inputs_;         // [history + BLOCK, width]: the convolution's inputs, starting with those before the block
    float* mixed_;          // [BLOCK, width]: its outputs
    float* states_;         // [group, strips, key_size, PANEL], padded to whole tiles
    int32_t slot_ = FRESH;  // where the states are now; if it is negative, they are in `states_`

  public:
    Task(const Problem& p, Index key_head)
        : p_(p), key_head_(key_head), width_(2 * p.key_size + p.group() * p.value_size),
          state_size_(round_up(p.key_size, TILE_ROWS) * round_up(p.value_size, PANEL)) {
        thread_local Scratch own;
        states_ = own.floats(p.group() * state_size_ + (p.history + 2 * BLOCK) * width_);
        mixed_ = states_ + p.group() * state_size_;
        inputs_ = mixed_ + BLOCK * width_;
    }

    __attribute__((noinline)) void run_chunk(Index chunk) {
        const Index start = p_.query_starts[chunk], end = p_.query_starts[chunk + 1];
        const int32_t target = p_.targets[chunk];
        if (p_.sources[chunk] != CONTINUED) begin(p_.sources[chunk]);
        if (end - start == 1) {
            decode(start, target);
        } else {
            if (slot_ >= 0) copy_states(std::exchange(slot_, DISCARDED), DISCARDED);
            for (Index first = start; first < end; first += BLOCK) prefill(first, std::min(BLOCK, end - first));
            if (target != DISCARDED) copy_states(slot_, target);
        }
        if (target == DISCARDED) return;
        for (Index i = 0; i < p_.history; i++) {
            float* row = conv_state(target, i);
            for_each_part([&](Index at, Index own, Index n) { std::copy_n(inputs_ + i * width_ + own, n, row + at); });
        }
    }

  private:
    // Calls work(first channel, its place among the task's own, count) for the query, the key and the values.
    template <class Work>
    INLINE void for_each_part(Work work) const {
        const Index size = p_.key_size, values = width_ - 2 * size;
        work(key_head_ * size, 0, size);
        work((p_.key_heads + key_head_) * size, size, size);
        work(2 * p_.key_heads * size + key_head_ * values, 2 * size, values);
    }

    void gather(const float* channels, float* to) const {
        for_each_part([&](Index at, Index own, Index n) { std::copy_n(channels + at, n, to + own); });
    }

    float* conv_state(int32_t slot, Index row) const {
        return p_.conv_states + slot * p_.conv_state_step + row * p_.channels();
    }

    // In the pool, a strip's rows lie apart, so they would fall in only some of L1's sets.
    State state(int32_t slot, Index h) const {
        if (slot < 0) return {states_ + h * state_size_, PANEL, round_up(p_.key_size, TILE_ROWS) * PANEL};
        const Index head = key_head_ * p_.group() + h;
        return {p_.states + slot * p_.state_step + head * p_.key_size * p_.value_size, p_.value_size, PANEL};
    }

    void begin(int32_t source) {
        slot_ = source;
        if (source == FRESH) {
            std::fill_n(states_, p_.group() * state_size_, 0.0f);
            std::fill_n(inputs_, p_.history * width_, 0.0f);
        } else {
            for (Index i = 0; i < p_.history; i++) gather(conv_state(source, i), inputs_ + i * width_);
        }
    }

    void copy_states(int32_t source, int32_t target) const {
        for (Index h = 0; h < p_.group(); h++) {
            const State from = state(source, h), to = state(target, h);
            for (Index c = 0; c < p_.value_size; c += PANEL) {
                for (Index i = 0, width = p_.value_size - c; i < p_.key_size; i++) {
                    Row(from.strip(c) + i * from.row_step, width).write(to.strip(c) + i * to.row_step, width);
                }
            }
        }
    }

    void convolve(Index first, Index count) {
        const Index history = p_.history, width = width_, channels = p_.channels(), size = p_.key_size;
        for (Index t = 0; t < count; t++) gather(p_.qkvz + (first + t) * p_.qkvz_step, inputs_ + (history + t) * width);
        for (Index t = 0; t < count; t++) {
            const float *inputs = inputs_ + t * width, *conv = p_.conv;
            float* mixed = mixed_ + t * width;
            for_each_part([&](Index at, Index own, Index n) {
                for (Index c = 0; c < n; c += LANES) {
                    Vec total = {};
                    for (Index i = 0; i <= history; i++) {
                        const Vec weight = load_up_to(conv + i * channels + at + c, n - c);
                        total += weight * load_up_to(inputs + i * width + own + c, n - c);
                    }
                    store_up_to(mixed + own + c, total, n - c);
                }
            });
            elementwise::gate(mixed, 1, nullptr, width, mixed);
            set_length(mixed, size, 1 / std::sqrt((float)size));
            set_length(mixed + size, size, 1);
        }
        std::copy(inputs_ + count * width, inputs_ + (count + history) * width, inputs_);
    }

    static INLINE void set_length(float* x, Index size, float length) {
        const float scale = length / std::sqrt(elementwise::dot(x, x, size) + 1e-6f);
        for (Index c = 0; c < size; c += LANES) store_up_to(x + c, load_up_to(x + c, size - c) * scale, size - c);
    }

    Tokens tokens_of(Index h, Index first, Index count) const {
        const Index head = key_head_ * p_.group() + h, key_size = p_.key_size, size = p_.value_size;
        Tokens tokens{mixed_, mixed_ + key_size, mixed_ + 2 * key_size + h * size, width_, count, key_size, size};
        for (Index t = 0; t < count; t++) {
            const float* ba = p_.ba + (first + t) * p_.ba_step + head;
            const float a = ba[p_.heads] + p_.dt_bias[head];
            tokens.beta[t] = 1 / (1 + std::exp(-ba[0]));
            tokens.decay[t] = std::exp(-p_.rate[head] * (a > 20 ? a : std::log1p(std::exp(a))));
        }
        return tokens;
    }

    void gated_norm(Index h, Index first, const Tokens& tokens) const {
        const Index size = p_.value_size, at = (key_head_ * p_.group() + h) * size;
        for (Index t = 0; t < tokens.count; t++) {
            float* read = tokens.v + t * width_;
            const float* z = p_.qkvz + (first + t) * p_.qkvz_step + p_.channels() + at;
            elementwise::rms_norm(read, p_.norm, p_.eps, size, read);
            elementwise::gate(z, 1, read, size, p_.out + (first + t) * p_.heads * size + at);
        }
    }

    void decode(Index row, int32_t target) {
        convolve(row, 1);
        for (Index h = 0; h < p_.group(); h++) {
            const Tokens token = tokens_of(h, row, 1);
            const State from = state(slot_, h);
            const bool last = slot_ < 0 || key_head_ * p_.group() + h + 1 == p_.heads;
            step(token, from, state(target, h), from.values + (last ? 0 : p_.key_size * p_.value_size));
            gated_norm(h, row, token);
        }
        slot_ = target;
    }

    void prefill(Index first, Index count) {
        const Index size = p_.key_size, values = width_ - 2 * size, step = p_.qkvz_step;
        convolve(first, count);
        Overlaps overlaps;
        overlaps.compute(mixed_, mixed_ + size, width_, count, size);

        // A head's channels are short runs that lie far apart, which the processor does not prefetch by itself.
        const Index tiles = p_.group() * ceil_div(p_.value_size, PANEL) * ceil_div(size, TILE_ROWS);
        const float *now = p_.qkvz + first * step, *next = now + count * step;
        const Index out_step = p_.heads * p_.value_size;
        Prefetcher fetchers[] = {
            {next + key_head_ * size, 4 * step, count, 4 * size, tiles},
            {next + (p_.key_heads + key_head_) * size, 4 * step, count, 4 * size, tiles},
            {next + 2 * p_.key_heads * size + key_head_ * values, 4 * step, count, 4 * values, tiles},
            {next + p_.channels() + key_head_ * values, 4 * step, count, 4 * values, tiles},
            {p_.out + (first + count) * out_step + key_head_ * values, 4 * out_step, count, 4 * values, tiles},
        };
        for (Index h = 0; h < p_.group(); h++) {
            const Tokens tokens = tokens_of(h, first, count);
            advance_block(tokens, overlaps, state(slot_, h), [&] {
                for (Prefetcher& each : fetchers) each.some();
            });
            gated_norm(h, first, tokens);
        }
    }
};

inline void run(const Problem& p, int threads) {
    std::vector<Index> firsts;  // of each run's chunks
    for (Index chunk = 0; chunk < p.chunks; chunk++) {
        if (p.sources[chunk] != CONTINUED) firsts.push_back(chunk);
    }
    const Index runs = firsts.size();
    firsts.push_back(p.chunks);
    parallel_for(runs * p.key_heads, threads, [&](Index i) {
        const WithoutDenormals flushing;  // a state that decays and is hardly written to passes through them
        const Index run = i / p.key_heads;
        Task task(p, i % p.key_heads);
        for (Index chunk = firsts[run]; chunk < firsts[run + 1]; chunk++) task.run_chunk(chunk);
    });
}

}  // namespace delta
