// The functions that library.py loads. A tensor is float32 unless it has a kind, and contiguous unless it has a step.

#include "attention.h"
#include "elementwise.h"
#include "gated_delta.h"
#include "matmul_few.h"
#include "matmul_int8.h"
#include "matmul_many.h"

// From this many rows on, repacking W saves more time than it costs.
constexpr Index MANY_ROWS = 24;
// Equals SPECULATIVE_ROWS in types.py. Drafts fill a step up to this many rows, and must not change how x is rounded.
constexpr Index UNROUNDED_ROWS = 32;

#pragma GCC visibility push(default)
extern "C" {

void matmul(const Matrix* matrix, const float* x, Index x_step, Index m, float* y, int threads) {
    const Matrix& w = *matrix;
#if defined(HAS_INT8_MATMUL)
    if (w.kind == INT8 && m > UNROUNDED_ROWS) return many::matmul(many::Integers{}, w, x, x_step, m, y, threads);
#endif
    with_format(w, [&](auto format) {
        using Format = decltype(format);
        constexpr int STREAMS = Format::BITS >= 16 ? REGISTERS / 4 : 4;  // packed formats need registers to unpack
        if (m <= 2) return few::matmul<2, STREAMS>(format, w, x, x_step, m, y, threads);
        if (m < MANY_ROWS) return few::matmul<4, REGISTERS / 8>(format, w, x, x_step, m, y, threads);
        many::matmul(many::Floats{Format::BITS, many::lay_out_floats<Format>}, w, x, x_step, m, y, threads);
    });
}

void attend(
    const float* q, const char* k, const char* v, Kind kind, Index q_step, Index k_step, Index v_step, Index heads,
    Index kv_heads, Index size, Index sequences, const int32_t* query_starts, const int32_t* kv_lengths,
    const int32_t* page_table, Index table_width, Index page_size, float* out, int threads
) {
    attention::run(
        {q, k, v, kind, q_step, k_step, v_step, heads, kv_heads, size, sequences, query_starts, kv_lengths, page_table,
         table_width, page_size, out},
        threads
    );
}

void gated_delta(
    const float* qkvz, const float* ba, Index qkvz_step, Index ba_step, const float* conv, const float* rate,
    const float* dt_bias, const float* norm, float eps, float* conv_states, float* states, Index conv_state_step,
    Index state_step, Index key_heads, Index heads, Index key_size, Index value_size, Index history, Index chunks,
    const int32_t* query_starts, const int32_t* sources, const int32_t* targets, float* out, int threads
) {
    delta::run(
        {qkvz, ba, qkvz_step, ba_step, conv, rate, dt_bias, norm, eps, conv_states, states, conv_state_step, state_step,
         key_heads, heads, key_size, value_size, history, chunks, query_starts, sources, targets, out},
        threads
    );
}

void add_rms_norm(
    const float* x, float* residual, const float* weight, float eps, Index rows, Index width, float* out, int threads
) {
    for_each_row(rows, width, threads, [&](Index row) {
        elementwise::add_rms_norm(x + row * width, residual + row * width, weight, eps, width, out + row * width);
    });
}

void add_layer_norm(
    const float* x, float* residual, const float* weight, const float* bias, float eps, Index rows, Index width,
    float* out, int threads
) {
    for_each_row(rows, width, threads, [&](Index row) {
        const Index at = row * width;
        elementwise::add_layer_norm(x + at, residual + at, weight, bias, eps, width, out + at);
    });
}

void rotate(
    const float* x, Index x_step, const float* cos, const float* sin, Index rows, Index heads, Index size, float* out,
    int threads
) {
    for_each_row(rows, heads * size, threads, [&](Index row) {
        for (Index h = 0; h < heads; h++) {
            float* to = out + (row * heads + h) * size;
            elementwise::rotate(x + row * x_step + h * size, cos + row * size, sin + row * size, size, to);
        }
    });
}

// The first `turning` channels of a head rotate. If `norm` is null, the heads are not normalized.
void rope_and_cache(
    const float* qkv, Index qkv_step, const float* cos, const float* sin, float* keys, float* values,
    const int64_t* slots, const float* norm, float eps, Index rows, Index heads, Index kv_heads, Index size,
    Index turning, float* out, int threads
) {
    for_each_row(rows, (heads + 2 * kv_heads) * size, threads, [&](Index row) {
        const float* from = qkv + row * qkv_step;
        const Index slot = slots[row] * kv_heads * size;
        for (Index h = 0; h < heads + kv_heads; h++, from += size) {
            float* to = h < heads ? out + (row * heads + h) * size : keys + slot + (h - heads) * size;
            if (norm) {
                elementwise::rms_norm(from, norm + h * size, eps, size, to);
            } else {
                std::copy(from + turning, from + size, to + turning);
            }
            elementwise::rotate(norm ? to : from, cos + row * turning, sin + row * turning, turning, to);
        }
        std::copy_n(from, kv_heads * size, values + slot);
    });
}

void silu_mul(const float* gate_up, Index rows, Index width, float* out, int threads) {
    for_each_row(rows, width, threads, [&](Index row) {
        const float* gate = gate_up + 2 * row * width;
        elementwise::gate(gate, 1, gate + width, width, out + row * width);
    });
}

void tanh_gelu(float* x, Index rows, Index width, int threads) {
    for_each_row(rows, width, threads, [&](Index row) { elementwise::tanh_gelu(x + row * width, width); });
}

void quick_gelu(float* x, Index rows, Index width, int threads) {
    for_each_row(rows, width, threads, [&](Index row) {
        elementwise::gate(x + row * width, 1.702f, nullptr, width, x + row * width);
    });
}
}
