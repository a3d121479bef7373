// The layouts of packed weights. A panel holds PANEL outputs for every input, in steps of DEPTH
// inputs, so that a product streams it from end to end. The last step is padded with zeros.
#pragma once

#include <cstddef>
#include <type_traits>

#include "crossed.h"
#include "kernel.h"
#include "rounding.h"

constexpr int PANEL = 2 * LANES;

// Where an output lies in a run of PANEL floats. A bfloat16 pair shares a 32-bit lane, so that a
// shift and a mask widen both.
template <class Float>
constexpr int place_in_panel(int output) {
    return std::is_same_v<Float, BFloat> ? output % LANES * 2 + output / LANES : output;
}

template <class Float>
INLINE void widen(const Float (&from)[PANEL], Vec (&halves)[2]) {
    if constexpr (std::is_same_v<Float, BFloat>) {
        Bits pairs = read_as<Bits>(from);
        halves[0] = Vec(pairs << 16);
        halves[1] = Vec(pairs & 0xFFFF0000);
    } else {
        halves[0] = load(from);
        halves[1] = load(from + LANES);
    }
}

template <class Weight>
struct FloatStep {
    static constexpr int DEPTH = 4;
    // A tile's innermost loop takes this much of a panel at a time.
    static constexpr int BEAT_BYTES = DEPTH * PANEL * sizeof(Weight);

    Weight weights[DEPTH][PANEL];

    static constexpr int64_t bytes_for(int) { return sizeof(FloatStep); }

    INLINE void write(int output, const Weight* from, int count) {
        int place = place_in_panel<Weight>(output);
        UNROLL for (int k = 0; k < count; k++) weights[k][place] = from[k];
    }

    void read(int output, float* to, const float*, int count) const {
        for (int k = 0; k < count; k++) {
            Vec halves[2];
            widen(weights[k], halves);
            to[k] = halves[output / LANES][output % LANES];
        }
    }
};

// A `Group` for each output, in 32-bit words as `dot` takes them. A panel's last step is cut short.
template <class Integer>
struct IntegerStep {
    static constexpr bool IS_BYTES = Group<Integer>::IS_BYTES;
    static constexpr int DEPTH = GROUP, PER_WORD = 4 / sizeof(Integer), WORDS = DEPTH / PER_WORD;
    static constexpr int BEAT_WORDS = IS_BYTES ? 4 : 3, BEAT_BYTES = BEAT_WORDS * PANEL * 4;
    static constexpr int OFFSET = IS_BYTES ? BYTE_OFFSET : 0;
    static constexpr bool HAS_EXCESSES = !IS_BYTES && CAN_CROSS;

    struct Scales {
        float scales[PANEL];
    };
    struct CrossedHead {
        float scales[PANEL];
        int32_t excesses[PANEL];
    };
    std::conditional_t<HAS_EXCESSES, CrossedHead, Scales> head;
    int32_t words[WORDS][PANEL];

    static constexpr int words_for(int count) {
        return round_up(round_up(count, TURN) / PER_WORD, BEAT_WORDS);
    }
    static constexpr int64_t bytes_for(int count) {
        return offsetof(IntegerStep, words) + words_for(count) * sizeof words[0];
    }

    INLINE void write(int output, const float* from, const float* inverse_scales, int count) {
        Group<Integer> group(from, inverse_scales, count);
        int32_t whole[WORDS + 1] = {};
        group.round_into(whole);
        head.scales[output] = group.scale;
        if constexpr (HAS_EXCESSES) head.excesses[output] = crossed_excess(whole, words_for(count));
        for (int word = 0, end = words_for(count); word < end; word++)
            words[word][output] = whole[word] ^ OFFSET * 0x01010101u;
    }

    void read(int output, float* to, const float* input_scales, int count) const {
        Integer whole[DEPTH];
        float values[DEPTH];
        for (int word = 0; word < words_for(count); word++)
            std::memcpy(whole + word * PER_WORD, &words[word][output], 4);
        for (int k = 0; k < words_for(count) * PER_WORD; k++)
            values[k] = head.scales[output] * Integer(whole[k] ^ OFFSET);
        rotate_back(values, count);
        for (int k = 0; k < count; k++) to[k] = values[k] * input_scales[k];
    }
};

// A packed matrix starts with this. Then come a scale for each input, and the panels. Integer
// weights are held divided by their input's scale, and inputs are multiplied by it before they are
// rounded; `balance.py` says why. Floats ignore the scales.
struct alignas(CACHE_LINE) Packed {
    FloatType type;

    static constexpr int64_t bytes_before_panels(int64_t depth) {
        return sizeof(Packed) + round_up(depth, TURN) * sizeof(float);
    }

    const float* input_scales() const { return reinterpret_cast<const float*>(this + 1); }

    template <class Step>
    Step* panels(int64_t depth) const {
        return reinterpret_cast<Step*>(uintptr_t(this) + bytes_before_panels(depth));
    }
};

template <class Step>
constexpr int64_t panel_bytes(int64_t depth) {
    int rest = depth % Step::DEPTH;
    return depth / Step::DEPTH * sizeof(Step) + (rest ? Step::bytes_for(rest) : 0);
}

template <class Step>
INLINE Step* moved(Step* step, int64_t bytes) {
    return reinterpret_cast<Step*>(reinterpret_cast<uintptr_t>(step) + bytes);
}

// Calls `body(step, first, count)` for each run of a row's `depth` inputs that shares a step.
template <class Step, class Body>
INLINE void for_each_step(int64_t depth, const Body& body) {
    int64_t whole = depth / Step::DEPTH, rest = depth % Step::DEPTH;
    for (int64_t step = 0; step < whole; step++) body(step, step * Step::DEPTH, Step::DEPTH);
    if (rest) body(whole, depth - rest, rest);
}

// Calls `body` with a null pointer to the kind of step that `type` is packed in.
template <class Body>
INLINE void with_step(FloatType type, const Body& body) {
    if (type == FloatType::int8) return body(static_cast<const IntegerStep<int8_t>*>(nullptr));
    if (type == FloatType::int16) return body(static_cast<const IntegerStep<int16_t>*>(nullptr));
    with_type(type, [&](auto weight) {
        body(static_cast<const FloatStep<decltype(weight)>*>(nullptr));
    });
}
