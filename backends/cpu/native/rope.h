// Rotary position embedding of one head.
#pragma once

#include <cstdint>

// Rotates one head by a row of the rope table, then scales it by `factor`.
inline void rotate(float* __restrict to, const float* head, const float* angles, int64_t size,
                   float factor) {
    int64_t half = size / 2;
    const float *cos = angles, *sin = angles + half;
    for (int64_t i = 0; i < half; i++) {
        to[i] = (head[i] * cos[i] - head[half + i] * sin[i]) * factor;
        to[half + i] = (head[half + i] * cos[i] + head[i] * sin[i]) * factor;
    }
}
