// RMS norm and layer norm of one row.
#pragma once

#include <cmath>

#include "simd.h"

// `out` may be `x`.
inline void rms_norm(float* out, const float* x, const float* weight, int64_t size, float eps) {
    Vec even{}, odd{};
    for (int64_t i = 0; i < size; i += 2 * LANES) {
        Vec first = load_first(x + i, size - i, 0);
        Vec second = load_first(x + i + LANES, size - i - LANES, 0);
        even = mul_add(first, first, even);
        odd = mul_add(second, second, odd);
    }
    float scale = 1 / std::sqrt(sum_lanes(even + odd) / size + eps);
    for (int64_t i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

inline void layer_norm(float* out, const float* x, const float* weight, const float* bias,
                       int64_t size, float eps) {
    Vec sums{};
    for (int64_t i = 0; i < size; i += LANES) sums += load_first(x + i, size - i, 0);
    float mean = sum_lanes(sums) / size;
    for (int64_t i = 0; i < size; i++) out[i] = x[i] - mean;
    rms_norm(out, out, weight, size, eps);
    for (int64_t i = 0; i < size; i++) out[i] += bias[i];
}
