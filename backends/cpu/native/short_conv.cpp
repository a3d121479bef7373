// The short causal convolution. A state is a sequence's last inputs, [kernel_size - 1][channels].
#include "activation.h"
#include "state_meta.h"

namespace {

// The channels of one task. Their weights and inputs stay in the L1 cache from token to token.
constexpr int64_t MIN_CHANNELS = 128, MAX_CHANNELS = 768;
constexpr int MAX_KERNEL_SIZE = 16;  // matches recurrent.py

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
        const int64_t parts = ceil_div(x.columns, width), size = (weight.rows - 1) * MAX_CHANNELS;
        float* scratch = pool.thread_scratch.floats(pool.threads() * size);
        pool.for_each(runs.size() * parts, [&](int64_t task, int thread) {
            const int64_t first = task % parts * width;
            convolve(runs[task / parts], first, std::min(width, x.columns - first),
                     scratch + thread * size);
        });
    }

    void convolve(const StateRun& run, int64_t first, int64_t count, float* earlier) const {
        const int64_t kept = weight.rows - 1, channels = x.columns;
        for (int64_t row = 0; row < kept; row++) {  // a copy, since the target may be the source
            float* to = earlier + row * MAX_CHANNELS;
            if (run.source) std::copy_n(run.source + row * channels + first, count, to);
            else std::fill_n(to, count, 0.f);
        }
        auto input = [&](int64_t token) {
            if (token < 0) return earlier + (token + kept) * MAX_CHANNELS;
            return x[run.first_token + token] + first;
        };

        for (int64_t token = 0; token < run.tokens; token++) {
            const float* inputs[MAX_KERNEL_SIZE];
            for (int64_t tap = 0; tap <= kept; tap++) inputs[tap] = input(token + tap - kept);
            convolve_token(out[run.first_token + token] + first, inputs, first, count);
        }

        auto save = [&](float* state, int64_t tokens) {
            for (int64_t row = 0; row < kept; row++)
                std::copy_n(input(tokens - kept + row), count, state + row * channels + first);
        };
        save(run.target, run.tokens);
        if (run.snapshot) save(run.snapshot, run.snapshot_length);
    }

    void convolve_token(float* __restrict to, const float* const* inputs, int64_t first,
                        int64_t count) const {
        const int64_t taps = weight.rows, stride = weight.stride;
        auto one_vector = [&](int64_t i, int64_t lanes) __attribute__((always_inline)) {
            const float* weights = weight.data + first + i;
            Vec sum = load_first(bias + first + i, lanes, 0);
            for (int64_t tap = 0; tap < taps; tap++, weights += stride)
                sum = mul_add(load_first(inputs[tap] + i, lanes, 0), load_first(weights, lanes, 0),
                              sum);
            store_first(to + i, lanes, activate(activation, sum));
        };
        int64_t i = 0;
        for (; i + LANES <= count; i += LANES) {
            __builtin_prefetch(inputs[taps - 1] + x.stride + i);  // the next token's
            __builtin_prefetch(to + out.stride + i, 1);
            one_vector(i, LANES);
        }
        if (i < count) one_vector(i, count - i);
    }
};

}  // namespace

EXPORT_KERNEL(short_conv, ShortConv);
