// The metadata of the recurrent kernels, which keep one float32 state in each block of a pool.
#pragma once

#include "kernel.h"

// One sequence's tokens in a step, and its states. `source` may be `target`.
struct StateRun {
    int64_t first_token, tokens;
    const float* source;  // null to start from zeros
    float *target, *snapshot;
    int64_t snapshot_length;  // 0 with no snapshot
};

struct StateMeta {
    Matrix states;
    const int32_t *query_starts, *sources, *targets, *snapshots, *snapshot_lengths;
    int64_t sequences;

    // Lists the sequences that have tokens. With no live row there are none: a graph's capture
    // runs each kernel once, and must not advance a state.
    std::vector<StateRun> runs(const ThreadPool& pool) const {
        std::vector<StateRun> runs;
        auto state_in = [&](int32_t block) { return block < 0 ? nullptr : states[block]; };
        for (int64_t i = 0; i < sequences && pool.live_rows > 0; i++) {
            if (query_starts[i] == query_starts[i + 1]) continue;
            runs.push_back({query_starts[i], query_starts[i + 1] - query_starts[i],
                            state_in(sources[i]), state_in(targets[i]), state_in(snapshots[i]),
                            snapshots[i] < 0 ? 0 : snapshot_lengths[i]});
        }
        return runs;
    }

    int64_t tokens() const { return query_starts[sequences]; }
};
