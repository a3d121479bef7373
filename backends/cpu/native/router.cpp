// The MoE router, which turns each row's logits into its experts and their weights.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "activation.h"
#include "kernel.h"

namespace {

// Returns the index of the first of the largest values, and replaces it with NaN, which is skipped.
int64_t take_best(float* values, int64_t count, float* value = nullptr) {
    Vec maxima = splat(-INF);
    for (int64_t i = 0; i < count; i += LANES)
        maxima = larger(load_first(values + i, count - i, -INF), maxima);
    const float best = max_lanes(maxima);
    int64_t index = 0;
    while (index + LANES < count && !any(load(values + index) == best)) index += LANES;
    while (values[index] != best) index++;
    if (value) *value = best;
    values[index] = NAN;
    return index;
}

// Raises NaN and -inf above an expert of a closed group, so that there is always one to take.
INLINE Vec choosable(Vec merits) { return larger(merits, splat(-FLT_MAX)); }

struct Router {
    int32_t* expert_ids;  // [rows][top_k], like `weights`
    float* weights;
    Matrix logits;
    const float *choice_bias, *scales;  // each may be null
    int64_t top_k, is_sigmoid, renormalize, groups, top_groups;
    double eps;

    void run(ThreadPool& pool) const {
        const int64_t rows = logits.live_rows(pool), padded = round_up(logits.columns, CACHE_LINE);
        float* scratch = pool.thread_scratch.floats(pool.threads() * 4 * padded);
        for_each_row(pool, rows, logits.columns * top_k, [&](int64_t row, int thread) {
            float *scores = scratch + thread * 4 * padded, *merits = scores + padded;
            score(logits[row], scores, merits);
            if (top_groups < groups) close_groups(merits, merits + padded, merits + 2 * padded);
            choose(scores, merits, expert_ids + row * top_k, weights + row * top_k);
        });
        // Experts that run in Python would read the padding's ids too.
        for (int64_t row = rows; row < logits.rows; row++)
            std::iota(expert_ids + row * top_k, expert_ids + (row + 1) * top_k, 0);
    }

    // Writes each expert's score, and the merit by which it is chosen.
    void score(const float* row, float* scores, float* merits) const {
        const int64_t experts = logits.columns;
        auto logits_at = [&](int64_t i) { return load_first(row + i, experts - i, -INF); };
        if (is_sigmoid) {
            for (int64_t i = 0; i < experts; i += LANES)
                store(scores + i, times_sigmoid(splat(1), logits_at(i)));
        } else {
            Vec maxima = splat(-INF), totals{};
            for (int64_t i = 0; i < experts; i += LANES) maxima = larger(logits_at(i), maxima);
            const float max = max_lanes(maxima);
            for (int64_t i = 0; i < experts; i += LANES) {
                store(scores + i, exp_nonpositive(logits_at(i) - max));
                totals += load(scores + i);
            }
            const float total = sum_lanes(totals);
            for (int64_t i = 0; i < experts; i += LANES)
                store(scores + i, load(scores + i) / total);
        }
        for (int64_t i = 0; i < experts; i += LANES) {
            Vec merit = choice_bias || groups > 1 ? load(scores + i) : logits_at(i);
            if (choice_bias) merit += load_first(choice_bias + i, experts - i, 0);
            store(merits + i, choosable(merit));
        }
    }

    void close_groups(float* merits, float* copy, float* totals) const {
        const int64_t size = logits.columns / groups;
        std::copy_n(merits, logits.columns, copy);
        for (int64_t group = 0; group < groups; group++) {
            float best, second;
            take_best(copy + group * size, size, &best);
            take_best(copy + group * size, size, &second);
            totals[group] = choosable(splat(best + second))[0];
        }
        for (int64_t taken = 0; taken < top_groups; taken++) take_best(totals, groups);
        for (int64_t group = 0; group < groups; group++)
            if (!std::isnan(totals[group])) std::fill_n(merits + group * size, size, -INF);
    }

    void choose(const float* scores, float* merits, int32_t* ids, float* chosen) const {
        float total = 0;
        for (int64_t k = 0; k < top_k; k++) {
            ids[k] = take_best(merits, logits.columns);
            total += chosen[k] = scores[ids[k]];
        }
        for (int64_t k = 0; k < top_k; k++) {
            if (renormalize) chosen[k] /= total + float(eps);
            if (scales) chosen[k] *= scales[ids[k]];
        }
    }
};

}  // namespace

EXPORT_KERNEL(router, Router);
