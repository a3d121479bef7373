// The short causal convolution. A state is a sequence's last inputs, [kernel_size - 1][channels].
#include "activation.h"
#include "state_meta.h"

namespace {

// The channels of one task. Their weights and inputs stay in the L1 cache from token to token.
constexpr int64_t MIN_CHANNELS = 128, MAX_CHANNELS = 768;

struct ShortConv {
    Matrix out, x, weight;
    const float* bias;
    StateMeta meta;
    Activation activation;

    void run(ThreadPool& pool) const {
        const std::vector<StateRun> runs = meta.runs(pool);
        out.zero_padding(meta.tokens(), pool);
        const int64_t even = round_up(x.columns * runs.size() / (4 * pool.threads()), CACHE_LINE);
        const int64_t width = std::clamp(even, MIN_CHANNELS, MAX_CHANNELS);
        const int64_t parts = ceil_div(x.columns, width), size = weight.rows * MAX_CHANNELS;
        float* scratch = pool.thread_scratch.floats(pool.threads() * size);
        pool.for_each(runs.size() * parts, [&](int64_t task, int thread) {
            const int64_t first = task % parts * width;
            convolve(runs[task / parts], first, std::min(width, x.columns - first),
                     scratch + thread * size);
        });
    }

    void convolve(const StateRun& run, int64_t first, int64_t count, float* scratch) const {
        const int64_t kept = weight.rows - 1, channels = x.columns;
        float *sums = scratch, *earlier = scratch + MAX_CHANNELS;
        for (int64_t row = 0; row < kept; row++) {  // a copy, since the target may be the source
            float* to = earlier + row * MAX_CHANNELS;
            if (run.source) std::copy_n(run.source + row * channels + first, count, to);
            else std::fill_n(to, count, 0.f);
        }
        auto input = [&](int64_t token) {
            if (token < 0) return earlier + (token + kept) * MAX_CHANNELS;
            return x[run.first_token + token] + first;
        };
        auto at = [=](const float* row, int64_t i) { return load_first(row + i, count - i, 0); };

        for (int64_t token = 0; token < run.tokens; token++) {
            for (int64_t tap = 0; tap <= kept; tap++) {
                const float *inputs = input(token + tap - kept), *weights = weight[tap] + first;
                const float* before = tap ? sums : bias + first;
                for (int64_t i = 0; i < count; i += LANES)
                    store(sums + i, mul_add(at(inputs, i), at(weights, i), at(before, i)));
            }
            float* to = out[run.first_token + token] + first;
            const float* next = input(std::min(token + 1, run.tokens - 1));
            for (int64_t i = 0; i < count; i += LANES) {
                __builtin_prefetch(next + i);
                store_first(to + i, count - i, activate(activation, load(sums + i)));
            }
        }

        auto save = [&](float* state, int64_t tokens) {
            for (int64_t row = 0; row < kept; row++)
                std::copy_n(input(tokens - kept + row), count, state + row * channels + first);
        };
        save(run.target, run.tokens);
        if (run.snapshot) save(run.snapshot, run.snapshot_length);
    }
};

}  // namespace

EXPORT_KERNEL(short_conv, ShortConv);
