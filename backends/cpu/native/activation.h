// Activation functions, each within about 2e-7 of the exact value for inputs near 1.
#pragma once

#include "simd.h"

enum class Activation : int64_t { identity, silu, gelu, gelu_tanh, relu, tanh, sigmoid };

INLINE Vec times_sigmoid(Vec factor, Vec x) {
    Vec small = exp_nonpositive(smaller(x, -x));
    return (x < 0.f ? factor * small : factor) / (1.f + small);
}

INLINE Vec tanh_of(Vec x) {
    Vec small = exp_nonpositive(2.f * smaller(x, -x)), square = x * x;
    Vec far = (1.f - small) / (1.f + small);
    Vec near = x + x * square * mul_add(square, splat(2.f / 15), splat(-1.f / 3));
    return square < 0.005f ? near : x < 0.f ? -far : far;  // 1 - small would lose a small x
}

// Exact GELU, with the normal distribution's tail from Abramowitz and Stegun, 7.1.26.
INLINE Vec gelu(Vec x) {
    Vec t = 1.f / mul_add(larger(x, -x), splat(0.3275911f * 0.70710678f), splat(1));
    Vec series = splat(1.061405429f / 2);
    constexpr float TERMS[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    UNROLL for (float term : TERMS) series = mul_add(series, t, splat(term / 2));
    Vec tail = series * t * exp_nonpositive(-0.5f * x * x);
    return x * (x < 0.f ? tail : 1.f - tail);
}

INLINE Vec activate(Activation function, Vec x) {
    switch (function) {
        case Activation::silu: return times_sigmoid(x, x);
        case Activation::gelu: return gelu(x);
        case Activation::gelu_tanh:
            return times_sigmoid(x, x * mul_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
        case Activation::relu: return x < 0.f ? Vec{} : x;
        case Activation::tanh: return tanh_of(x);
        case Activation::sigmoid: return times_sigmoid(splat(1), x);
        default: return x;
    }
}
