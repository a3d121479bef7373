// Kernels that only read or only multiply-add, to measure the peaks that benchmarks compare with.
#include "kernel.h"

namespace {

// Each thread reads its range as `streams` interleaved parts; the best number depends on the chip.
struct ReadAll {
    float* sink;  // [threads]
    const char* memory;
    int64_t bytes, streams, prefetch_bytes;

    void run(ThreadPool& pool) const {
        int64_t length = bytes / CACHE_LINE / (pool.threads() * streams) * CACHE_LINE;
        pool.for_each(pool.threads(), [&](int64_t task, int) {
            with_constant<8>(streams, [&](auto constant) {
                constexpr int STREAMS = constant;
                Bits seen[STREAMS] = {};
                const char* start = memory + task * STREAMS * length;
                for (const char* line = start; line < start + length; line += CACHE_LINE) {
                    UNROLL for (int s = 0; s < STREAMS; s++) {
                        if (prefetch_bytes) __builtin_prefetch(line + s * length + prefetch_bytes);
                        UNROLL for (int i = 0; i < CACHE_LINE; i += sizeof(Bits))
                            seen[s] |= read_as<Bits>(line + s * length + i);
                    }
                }
                UNROLL for (int s = 0; s < STREAMS; s++) sink[task] += sum_lanes(Vec(seen[s]));
            });
        });
    }
};

// Each thread does `count` vector multiply-adds.
struct MultiplyAdd {
    float* sink;  // [threads]
    int64_t count;

    void run(ThreadPool& pool) const {
        pool.for_each(pool.threads(), [&](int64_t task, int) {
            Vec sums[ACCUMULATORS], factor = splat(sink[task] * 0 + 0.7f), term = factor * factor;
            UNROLL for (int i = 0; i < ACCUMULATORS; i++) sums[i] = factor * float(i);
            for (int64_t left = count; left > 0; left -= ACCUMULATORS)
                UNROLL for (Vec& sum : sums) sum = mul_add(sum, factor, term);
            UNROLL for (int i = 0; i < ACCUMULATORS; i++) sink[task] += sum_lanes(sums[i]);
        });
    }
};

}  // namespace

EXPORT_KERNEL(read_all, ReadAll);
EXPORT_KERNEL(multiply_add, MultiplyAdd);
