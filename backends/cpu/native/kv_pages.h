// The layout of the KV cache. A page is STRIP positions of one head: keys as [head_size][STRIP],
// then values as [STRIP][head_size]. A cache block holds whole pages.
//
// A 16-bit page holds float16 numbers, and ends with a scale for each key and each value. So it has
// bfloat16's range with three bits more precision. A vector whose magnitudes lie too far apart for
// one scale is stored as bfloat16 instead. An FP8 page has such scales too.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

constexpr int STRIP = 16, STRIP_VECS = STRIP / LANES;

struct PageScales {
    float keys[STRIP], values[STRIP];  // in a 16-bit page: powers of two, or AS_BFLOAT
};
constexpr float AS_BFLOAT = -1;

template <class Cached>
constexpr bool HAS_SCALES = !std::is_same_v<Cached, float>;

template <class Cached>
constexpr int64_t page_length(int64_t head_size) {
    return 2 * STRIP * head_size + HAS_SCALES<Cached> * sizeof(PageScales) / sizeof(Cached);
}

template <class Cached>
INLINE PageScales* scales_of(const Cached* page, int64_t head_size) {
    return reinterpret_cast<PageScales*>(const_cast<Cached*>(page) + 2 * STRIP * head_size);
}

// Stores one key or value in 16 bits, and returns its scale. That is NaN if a number is not finite,
// so that the logits are too: an infinite key could pass unseen, as a score of minus infinity.
INLINE float encode_vector(Half* to, const float* from, int64_t size) {
    Ints largest{};
    Vec smallest = splat(INF);  // of those that are not zero
    for (int64_t i = 0; i < size; i += LANES) {
        Ints magnitudes = Ints(load(from + i)) & 0x7FFFFFFF;
        largest = larger(magnitudes, largest);
        smallest = smaller(magnitudes == 0 ? splat(INF) : Vec(magnitudes), smallest);
    }
    float peak = max_magnitude(Vec(largest));
    if (!(peak < INF) || peak == 0) {
        std::fill_n(to, size, Half{});
        return peak * 0;
    }
    uint32_t exponent = read_as<uint32_t>(&peak) & 0x7F800000;
    float scale = read_as<float>(&exponent) * 0x1p-14f;  // the peak becomes less than 2^15
    // Below 2^-17 float16 is coarser than bfloat16, and a tiny scale would underflow the weights.
    bool fits = scale > 0x1p-80f && !any(smallest < scale * 0x1p-17f);
    for (int64_t i = 0; i < size; i += LANES) {
        if (fits) store(to + i, load(from + i) * (1 / scale));
        else store(reinterpret_cast<BFloat*>(to) + i, load(from + i));
    }
    return fits ? scale : AS_BFLOAT;
}

// Undoes `encode_vector`. The scale is a power of two, so nothing is rounded.
INLINE void decode_vector(float* to, const Half* from, float scale, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) {
        if (scale == AS_BFLOAT) store(to + i, load(reinterpret_cast<const BFloat*>(from) + i));
        else store(to + i, load(from + i) * scale);
    }
}

// Stores one key or value in FP8. One whose scale would be subnormal is stored as zeros.
INLINE float encode_vector(Fp8* to, const float* from, int64_t size) {
    Ints largest{};
    for (int64_t i = 0; i < size; i += LANES)
        largest = larger(Ints(load(from + i)) & 0x7FFFFFFF, largest);
    float scale = max_magnitude(Vec(largest)) / FP8_MAX;
    if (!(scale > 0x1p-126f && scale < INF)) {
        std::fill_n(to, size, Fp8{});
        return scale * 0;
    }
    for (int64_t i = 0; i < size; i += LANES) store(to + i, load(from + i) / scale);
    return scale;
}

INLINE bool has_bfloat(const PageScales& scales) {
    Ints found{};
    UNROLL for (int i = 0; i < STRIP; i += LANES)
        found |= (load(scales.keys + i) == AS_BFLOAT) | (load(scales.values + i) == AS_BFLOAT);
    return any(found);
}

// Converts a 16-bit page to a float32 page, with scales that have no AS_BFLOAT.
inline void widen_page(float* to, PageScales& to_scales, const Half* page, int64_t head_size) {
    const PageScales& scales = *scales_of(page, head_size);
    auto widen_run = [&](int64_t i, Vec its_scales) {
        Vec as_bfloat = load(reinterpret_cast<const BFloat*>(page) + i);
        store(to + i, its_scales == AS_BFLOAT ? as_bfloat : load(page + i));
    };
    for (int64_t i = 0; i < STRIP * head_size; i += LANES) {
        widen_run(i, load(scales.keys + i % STRIP));
        widen_run(STRIP * head_size + i, splat(scales.values[i / head_size]));
    }
    for (int i = 0; i < STRIP; i++) {
        to_scales.keys[i] = scales.keys[i] == AS_BFLOAT ? 1 : scales.keys[i];
        to_scales.values[i] = scales.values[i] == AS_BFLOAT ? 1 : scales.values[i];
    }
}
