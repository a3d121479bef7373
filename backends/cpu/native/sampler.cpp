// The sampling and logprob kernels. Nothing here sorts the vocabulary.
#include <cmath>

#include "kernel.h"

namespace {

constexpr float FLOAT_MAX = std::numeric_limits<float>::max();

// Returns the largest value, ignoring NaN.
float max_of(const float* values, int64_t count) {
    Vec maxima[4] = {splat(-INF), splat(-INF), splat(-INF), splat(-INF)};
    int64_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES)
        UNROLL for (int v = 0; v < 4; v++)
            maxima[v] = larger(load(values + i + v * LANES), maxima[v]);
    for (; i < count; i += LANES)
        maxima[0] = larger(load_first(values + i, count - i, -INF), maxima[0]);
    return max_lanes(larger(larger(maxima[0], maxima[1]), larger(maxima[2], maxima[3])));
}

int32_t first_index_of(float wanted, const float* values, int64_t count) {
    int64_t i = 0;
    while (i + LANES <= count && !any(load(values + i) == wanted)) i += LANES;
    for (; i < count; i++)
        if (values[i] == wanted) return i;
    return 0;
}

// Returns the largest weight w such that those from w up measure at least `target`: the threshold
// of top-k or top-p. The bits of non-negative floats sort as the floats do. `candidates` is
// scratch.
template <class Measure>
float radix_select(const float* weights, int64_t count, float* candidates, double target,
                   const Measure& measure) {
    constexpr int DIGIT_BITS = 10, DIGITS = 1 << DIGIT_BITS;  // weights up to 1 have 30 bits
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        auto digit_of = [&](float weight) {
            return read_as<uint32_t>(&weight) >> shift & (DIGITS - 1);
        };
        double histogram[DIGITS] = {};
        for (int64_t i = 0; i < count; i++) histogram[digit_of(weights[i])] += measure(weights[i]);
        uint32_t digit = DIGITS - 1, lowest = 0;
        while (lowest < digit && histogram[lowest] == 0) lowest++;  // rounding must not pass it
        for (; digit > lowest && (histogram[digit] < target || histogram[digit] == 0); digit--)
            target -= histogram[digit];
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++) {
            float weight = weights[i];
            candidates[kept] = weight;
            kept += digit_of(weight) == digit;
        }
        weights = candidates;
        count = kept;
    }
    return candidates[0];
}

INLINE Bits fmix32(Bits x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

// Samples among the weights from `threshold` up. `weights` is padded with zeros to whole vectors.
int32_t gumbel_argmax(const float* weights, int64_t count, float threshold, const uint32_t* key) {
    float best = 0;
    int32_t winner = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        Vec weight = load(weights + i);
        if (!any(weight >= threshold)) continue;
        Bits noise = fmix32(fmix32(Bits(lane_indices() + int32_t(i)) ^ key[0]) + key[1]);
        // -log(1 - u) is at least u, so few tokens are worth a logarithm.
        Vec lower_bound = __builtin_convertvector(Ints(noise >> 8), Vec) * 0x1.fffp-25f;
        Ints may_win = (weight >= threshold) & (weight > best * lower_bound);
        if (!any(may_win)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!may_win[lane]) continue;
            float score = weight[lane] / -std::log1p(-(noise[lane] + 0.5) * 0x1p-32);
            if (score > best) best = score, winner = i + lane;
        }
    }
    return winner;
}

struct Sample {
    int32_t* out;
    Matrix logits;
    const int32_t* slots;
    const uint32_t* noise_keys;
    const int32_t* biased;
    const float *repetition, *frequency, *presence, *temperature;
    const int32_t* top_k;
    const float *top_p, *min_p;
    int32_t *last_tokens, *history;
    const float* bias;

    void run(ThreadPool& pool) const {
        int64_t rows = logits.live_rows(pool), padded = round_up(logits.columns, CACHE_LINE);
        float* scratch = pool.thread_scratch.floats(pool.threads() * 2 * padded);
        pool.for_each(rows, [&](int64_t row, int thread) {
            float* own_scratch = scratch + thread * 2 * padded;
            out[row] = sample_row(row, own_scratch, own_scratch + padded);
        });
        for (int64_t row = 0; row < rows; row++) {
            last_tokens[slots[row]] = out[row];
            if (is_penalised(row)) history[slots[row] * logits.columns + out[row]] += 2;
        }
        std::fill(out + rows, out + logits.rows, 0);
    }

    bool is_penalised(int64_t row) const {
        return repetition[row] != 1 || frequency[row] != 0 || presence[row] != 0;
    }

    const float* apply_penalties(int64_t row, float* scratch) const {
        const int64_t vocab = logits.columns;
        if (!biased[row] && !is_penalised(row)) return logits[row];
        std::copy_n(logits[row], vocab, scratch);
        if (biased[row])
            for (int64_t i = 0; i < vocab; i++) scratch[i] += bias[slots[row] * vocab + i];
        if (!is_penalised(row)) return scratch;
        const int32_t* seen = history + slots[row] * vocab;
        for (int64_t i = 0; i < vocab; i++) {
            if (seen[i] == 0) continue;
            float score = scratch[i];
            score = score > 0 ? score / repetition[row] : score * repetition[row];
            int count = seen[i] / 2;
            scratch[i] = score - frequency[row] * count - (count ? presence[row] : 0);
        }
        return scratch;
    }

    int32_t sample_row(int64_t row, float* weights, float* candidates) const {
        const int64_t vocab = logits.columns;
        const float* scores = apply_penalties(row, weights);
        float max = max_of(scores, vocab);
        if (temperature[row] == 0 || !(std::abs(max) <= FLOAT_MAX))
            return first_index_of(max, scores, vocab);

        // Unnormalised probabilities, in which the best token has 1.
        float inverse_temperature = 1 / temperature[row], threshold = 0;
        for (int64_t i = 0; i < vocab; i += LANES) {
            Vec score = larger(load_first(scores + i, vocab - i, -INF), splat(-INF));
            store(weights + i, exp_nonpositive((score - max) * inverse_temperature));
        }
        if (top_k[row] < vocab)
            threshold =
                radix_select(weights, vocab, candidates, top_k[row], [](float) { return 1.; });
        if (top_p[row] < 1) {
            int64_t kept = 0;
            double mass = 0;
            for (int64_t i = 0; i < vocab; i++)
                if (weights[i] >= threshold) mass += candidates[kept++] = weights[i];
            threshold = radix_select(candidates, kept, candidates, top_p[row] * mass,
                                     [](float w) { return w; });
        }
        return gumbel_argmax(weights, vocab, std::max(threshold, min_p[row]), noise_keys + 2 * row);
    }
};

struct Logprobs {
    float* logprobs;
    int32_t *ranks, *top_token_ids;
    float* top_logprobs;
    int64_t max_top;
    Matrix logits;
    const int32_t *targets, *top_counts;

    void run(ThreadPool& pool) const {
        pool.for_each(logits.live_rows(pool), [&](int64_t row, int) {
            if (top_counts[row] >= 0) score(row);
        });
    }

    void score(int64_t row) const {
        constexpr int64_t CHUNK = 64 * LANES;  // float32 sums stay short, and so stay accurate
        const int64_t vocab = logits.columns;
        const float* scores = logits[row];
        float max = max_of(scores, vocab), target = scores[targets[row]];
        double total = 0;
        Ints likelier{};
        for (int64_t start = 0; start < vocab; start += CHUNK) {
            Vec totals{};
            for (int64_t i = start; i < std::min(start + CHUNK, vocab); i += LANES) {
                Vec score = load_first(scores + i, vocab - i, -INF);
                totals += exp_nonpositive(score - max);
                likelier -= score > target;
            }
            total += sum_lanes(totals);
        }
        float log_total = std::log(total);
        logprobs[row] = target - max - log_total;
        ranks[row] = 1;
        for (int lane = 0; lane < LANES; lane++) ranks[row] += likelier[lane];

        float* top = top_logprobs + row * max_top;
        find_top(scores, top_counts[row], top_token_ids + row * max_top, top);
        for (int i = 0; i < top_counts[row]; i++) top[i] = top[i] - max - log_total;
    }

    // Finds the top tokens with a heap that has the worst on top. In a tie the lower id is better.
    void find_top(const float* scores, int count, int32_t* ids, float* values) const {
        if (count == 0) return;
        auto sort_key = [&](int32_t id) { return scores[id] > -INF ? scores[id] : -INF; };
        auto better = [&](int32_t a, int32_t b) {
            return sort_key(a) != sort_key(b) ? sort_key(a) > sort_key(b) : a < b;
        };
        for (int id = 0; id < count; id++) ids[id] = id;
        std::make_heap(ids, ids + count, better);
        float worst = sort_key(ids[0]);
        for (int32_t id = count; id < logits.columns; id++) {
            if (!(scores[id] > worst)) continue;
            std::pop_heap(ids, ids + count, better);
            ids[count - 1] = id;
            std::push_heap(ids, ids + count, better);
            worst = sort_key(ids[0]);
        }
        std::sort_heap(ids, ids + count, better);
        for (int i = 0; i < count; i++) values[i] = scores[ids[i]];
    }
};

}  // namespace

EXPORT_KERNEL(sample, Sample);
EXPORT_KERNEL(logprobs, Logprobs);
