// Norms, rotations and activations, each in one pass over a row.
#pragma once

#include "simd.h"

namespace elementwise {

INLINE float dot(const float* a, const float* b, Index width) {
    Vec total = {};
    for (Index c = 0; c < width; c += LANES) total += load_up_to(a + c, width - c) * load_up_to(b + c, width - c);
    return sum(total);
}

// `out` may be x.
inline void rms_norm(const float* x, const float* weight, float eps, Index width, float* out) {
    const float scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
    for (Index c = 0; c < width; c += LANES) {
        store_up_to(out + c, load_up_to(x + c, width - c) * scale * load_up_to(weight + c, width - c), width - c);
    }
}

inline void add_rms_norm(const float* x, float* residual, const float* weight, float eps, Index width, float* out) {
    Vec squares = {};
    for (Index c = 0; c < width; c += LANES) {
        Vec value = load_up_to(x + c, width - c) + load_up_to(residual + c, width - c);
        store_up_to(residual + c, value, width - c);
        squares += value * value;
    }
    const float scale = 1 / std::sqrt(sum(squares) / width + eps);
    for (Index c = 0; c < width; c += LANES) {
        Vec normed = load_up_to(residual + c, width - c) * scale;
        store_up_to(out + c, normed * load_up_to(weight + c, width - c), width - c);
    }
}

// The variance gets its own pass, about the mean. In one pass, a large mean would cause catastrophic cancellation.
inline void add_layer_norm(
    const float* x, float* residual, const float* weight, const float* bias, float eps, Index width, float* out
) {
    Vec total = {}, squares = {};
    for (Index c = 0; c < width; c += LANES) {
        Vec value = load_up_to(x + c, width - c) + load_up_to(residual + c, width - c);
        store_up_to(residual + c, value, width - c);
        total += value;
    }
    const float mean = sum(total) / width;
    for (Index c = 0; c < width; c += LANES) {
        Vec centred = lane_numbers() < int32_t(width - c) ? load_up_to(residual + c, width - c) - mean : Vec{};
        squares += centred * centred;
    }
    const float scale = 1 / std::sqrt(sum(squares) / width + eps);
    for (Index c = 0; c < width; c += LANES) {
        Vec normed = (load_up_to(residual + c, width - c) - mean) * scale;
        store_up_to(out + c, normed * load_up_to(weight + c, width - c) + load_up_to(bias + c, width - c), width - c);
    }
}

// Rotates one head. The first half of `sin` is already negated. `out` may be x.
inline void rotate(const float* x, const float* cos, const float* sin, Index size, float* out) {
    const Index half = size / 2;
    for (Index c = 0, left = half; left > 0; c += LANES, left -= LANES) {
        Vec a = load_up_to(x + c, left), b = load_up_to(x + half + c, left);
        store_up_to(out + c, a * load_up_to(cos + c, left) + b * load_up_to(sin + c, left), left);
        store_up_to(out + half + c, b * load_up_to(cos + half + c, left) + a * load_up_to(sin + half + c, left), left);
    }
}

// x / (1 + 2^exponent). A tiny result becomes zero, since denormals are slow.
INLINE Vec damped(Vec x, Vec exponent) { return exponent > 60.0f ? x * 0.0f : x / (1.0f + two_to_the(exponent)); }

// out = x * sigmoid(slope * x) * factor, where a null factor is 1.
INLINE void gate(const float* x, float slope, const float* factor, Index width, float* out) {
    for (Index c = 0; c < width; c += LANES) {
        Vec value = load_up_to(x + c, width - c);
        value = damped(value, value * (-slope * LOG2_E));
        store_up_to(out + c, factor ? value * load_up_to(factor + c, width - c) : value, width - c);
    }
}

// GELU's tanh form, in place. It uses (1 + tanh(y)) / 2 = sigmoid(2y).
inline void tanh_gelu(float* x, Index width) {
    constexpr float SLOPE = 1.5957691216f;  // twice the root of 2 / pi
    for (Index c = 0; c < width; c += LANES) {
        const Vec value = load_up_to(x + c, width - c);
        store_up_to(x + c, damped(value, value * (value * value * 0.044715f + 1.0f) * (-SLOPE * LOG2_E)), width - c);
    }
}

}  // namespace elementwise
