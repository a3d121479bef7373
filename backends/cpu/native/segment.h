// Attention of a few query rows to one segment of the KV cache.
//
// Segments start at multiples of SEGMENT, and a query's segments are folded together in order. A
// position that a query cannot see adds an exact zero. So a query gets the same bits whichever
// others share its tile, in prefill as in decode.
#pragma once

#include "activation.h"
#include "kernel.h"
#include "pages.h"

constexpr int SEGMENT = 128, SEGMENT_PAGES = SEGMENT / STRIP;
constexpr int QUERY_ROWS = std::min(6, ACCUMULATORS / STRIP_VECS);

constexpr int strips_for(int rows) {
    int fitting = ACCUMULATORS / (rows * STRIP_VECS);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

// Positions `begin` to `end`.
struct Span {
    int begin, end;

    bool empty() const { return begin >= end; }
};

// A softmax in progress is head_size weighted sums of values, then this, in one more strip.
struct Softmax {
    float max, total;
};

INLINE Softmax& softmax_of(float* state, int head_size) {
    return *reinterpret_cast<Softmax*>(state + head_size);
}

INLINE void start_softmax(float* state, int head_size) {
    std::fill_n(state, head_size, 0.f);
    softmax_of(state, head_size) = {-INF, 0};
}

INLINE void fold_softmax(float* state, float* part, int head_size) {
    Softmax &whole = softmax_of(state, head_size), added = softmax_of(part, head_size);
    if (added.total == 0) return;
    float max = std::max(whole.max, added.max);
    Vec scales = exp_of_negative(Vec{whole.max - max, added.max - max});
    whole = {max, whole.total * scales[0] + added.total * scales[1]};
    for (int i = 0; i < head_size; i += LANES)
        store(state + i, mul_add(load(state + i), splat(scales[0]), load(part + i) * scales[1]));
}

template <class Cached>
struct Segment {
    const Cached* pages[2 * SEGMENT_PAGES];  // its own, then those that will be read next
    const PageScales* scales[SEGMENT_PAGES] = {};  // null for a cache in float32
    int head_size;
    float softcap;  // 0 for none

    // `seen` is counted from the segment's start. `parts` gets a softmax state for each row.
    // `cold` says that the pages are not in the cache yet.
    template <int ROWS>
    void attend(const float* queries, const Span* seen, float* parts, bool cold) const {
        constexpr int STRIPS = strips_for(ROWS);
        Span all{SEGMENT, 0};
        for (int row = 0; row < ROWS; row++) {
            softmax_of(part(parts, row), head_size) = {-INF, 0};
            if (seen[row].empty()) continue;
            all = {std::min(all.begin, seen[row].begin), std::max(all.end, seen[row].end)};
        }
        if (all.empty()) return;

        alignas(CACHE_LINE) float weights[ROWS][SEGMENT];
        int first_page = all.begin / STRIP, end_page = ceil_div(all.end, STRIP), page = first_page;
        for (; page + STRIPS <= end_page; page += STRIPS)
            score<ROWS, STRIPS>(queries, page, cold, weights);
        for (; page < end_page; page++) score<ROWS, 1>(queries, page, cold, weights);
        rescale<ROWS>(weights, {first_page, end_page}, &PageScales::keys);
        for (int row = 0; softcap && row < ROWS; row++)
            for (int i = first_page * STRIP; i < end_page * STRIP; i += LANES)
                store(weights[row] + i, softcap * tanh_of(load(weights[row] + i) / softcap));
        for (int row = 0; row < ROWS; row++)
            softmax_of(part(parts, row), head_size) =
                exponentiate(weights[row], {first_page * STRIP, end_page * STRIP}, seen[row]);
        rescale<ROWS>(weights, {first_page, end_page}, &PageScales::values);

        int feature = 0;
        for (; feature + STRIPS * STRIP <= head_size; feature += STRIPS * STRIP)
            weigh_values<ROWS, STRIPS>(weights, all, feature, cold, parts);
        for (; feature < head_size; feature += STRIP)
            weigh_values<ROWS, 1>(weights, all, feature, cold, parts);
    }

private:
    float* part(float* parts, int row) const { return parts + row * (head_size + STRIP); }

    template <int ROWS>
    INLINE void rescale(float (*weights)[SEGMENT], Span some_pages,
                        float (PageScales::*side)[STRIP]) const {
        for (int page = some_pages.begin; scales[0] && page < some_pages.end; page++) {
            UNROLL for (int i = 0; i < STRIP; i += LANES) {
                Vec factors = load(scales[page]->*side + i);
                UNROLL for (int row = 0; row < ROWS; row++) {
                    float* at = weights[row] + page * STRIP + i;
                    store(at, load(at) * factors);
                }
            }
        }
    }

    template <int ROWS, int STRIPS>
    __attribute__((noinline)) void score(const float* queries, int first_page, bool cold,
                                         float (*scores)[SEGMENT]) const {
        constexpr int VECS = STRIPS * STRIP_VECS;
        const int64_t size = head_size;
        const Cached *keys[STRIPS], *next_keys[STRIPS];
        UNROLL for (int s = 0; s < STRIPS; s++) {
            keys[s] = pages[first_page + s];
            next_keys[s] = pages[first_page + STRIPS + s];
        }
        Vec sums[ROWS][VECS] = {};
        for (int64_t pair = 0; pair < size; pair += 2) {
            if (cold) {
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    __builtin_prefetch(keys[s] + (size + pair) * STRIP);  // the page's values
                    __builtin_prefetch(next_keys[s] + pair * STRIP);
                }
            }
            UNROLL for (int64_t feature = pair; feature < pair + 2; feature++) {
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    Vec key[STRIP_VECS];
                    UNROLL for (int v = 0; v < STRIP_VECS; v++)
                        key[v] = load(keys[s] + feature * STRIP + v * LANES);
                    UNROLL for (int row = 0; row < ROWS; row++)
                        accumulate(sums[row] + s * STRIP_VECS, queries[row * size + feature], key);
                }
            }
        }
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int v = 0; v < VECS; v++)
                store(scores[row] + first_page * STRIP + v * LANES, sums[row][v]);
    }

    static INLINE void accumulate(Vec* sums, float factor, const Vec* strip) {
        Vec factors = splat(factor);
        UNROLL for (int v = 0; v < STRIP_VECS; v++) sums[v] = mul_add(factors, strip[v], sums[v]);
    }

    // Scores become weights. Unseen ones are overwritten, not scaled: they may be NaN.
    static Softmax exponentiate(float* scores, Span scored, Span seen) {
        if (seen.empty()) {
            std::fill(scores + scored.begin, scores + scored.end, 0.f);
            return {-INF, 0};
        }
        Vec maxima = splat(-INF), totals{};
        if (seen.begin > scored.begin || seen.end < scored.end) {
            for (int i = scored.begin; i < scored.end; i += LANES) {
                Ints at = lane_indices() + i;
                store(scores + i, (at >= seen.begin) & (at < seen.end) ? load(scores + i) : maxima);
            }
        }
        for (int i = scored.begin; i < scored.end; i += LANES)
            maxima = larger(load(scores + i), maxima);
        float max = max_lanes(maxima);
        for (int i = scored.begin; i < scored.end; i += LANES) {
            Vec weights = exp_of_negative(load(scores + i) - max);
            store(scores + i, weights);
            totals += weights;
        }
        return {max, sum_lanes(totals)};
    }

    template <int ROWS, int STRIPS>
    __attribute__((noinline)) void weigh_values(const float (*weights)[SEGMENT], Span span,
                                                int first_feature, bool cold, float* parts) const {
        constexpr int VECS = STRIPS * STRIP_VECS;
        const int64_t size = head_size;
        Vec sums[ROWS][VECS] = {};
        for (int64_t position = span.begin; position < span.end;) {
            const Cached* values =
                pages[position / STRIP] + (STRIP + position % STRIP) * size + first_feature;
            int64_t page_end = std::min<int64_t>(span.end, round_up(position + 1, STRIP));
            // Memory would idle here, so it fetches the keys of the next segment.
            const int64_t to_next_keys = pages[SEGMENT_PAGES + position / STRIP] -
                                         pages[position / STRIP] - STRIP * size;
            for (; position < page_end; position++, values += size) {
                if (cold) {
                    UNROLL for (size_t i = 0; i < STRIPS * STRIP; i += CACHE_LINE / sizeof(Cached))
                        __builtin_prefetch(values + to_next_keys + i);
                }
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    Vec value[STRIP_VECS];
                    UNROLL for (int v = 0; v < STRIP_VECS; v++)
                        value[v] = load(values + s * STRIP + v * LANES);
                    UNROLL for (int row = 0; row < ROWS; row++)
                        accumulate(sums[row] + s * STRIP_VECS, weights[row][position], value);
                }
            }
        }
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int v = 0; v < VECS; v++)
                store(part(parts, row) + first_feature + v * LANES, sums[row][v]);
    }
};
