// A mixture of experts. Each expert multiplies the rows that chose it, and only those.
//
// A row's results are added in the order of the experts' indices, whatever else is in the batch.
#include <cmath>
#include <vector>

#include "linear.h"

namespace {

struct Choice {
    int64_t row;
    float share;
};

struct Experts {
    Matrix out, x, logits;
    Matrix gathered, inner, result;  // scratch, with as many rows as `x`
    const Packed *gate_ups, *downs;
    int64_t gate_up_bytes, down_bytes;  // of one expert
    Activation activation;
    int64_t intermediate_size, top_k, renormalize;

    void run(Pool& pool) const {
        std::vector<std::vector<Choice>> choices(logits.columns);
        for (int64_t row = 0; row < x.live_rows(pool); row++) {
            route(row, choices);
            std::fill_n(out[row], out.columns, 0.f);
        }
        for (int64_t expert = 0; expert < logits.columns; expert++)
            if (!choices[expert].empty()) add_expert(pool, expert, choices[expert]);
    }

    void route(int64_t row, std::vector<std::vector<Choice>>& choices) const {
        std::vector<float> weights(logits[row], logits[row] + logits.columns), left = weights;
        float best = *std::max_element(weights.begin(), weights.end()), all = 0, chosen = 0;
        for (float& weight : weights) all += weight = std::exp(weight - best);
        for (float& logit : left) logit = logit > -INF ? logit : -3e38f;  // NaN too is chosen once
        std::vector<int64_t> experts(top_k);
        for (int64_t& expert : experts) {
            expert = std::max_element(left.begin(), left.end()) - left.begin();
            left[expert] = -INF;
            chosen += weights[expert];
        }
        for (int64_t expert : experts)
            choices[expert].push_back({row, weights[expert] / (renormalize ? chosen : all)});
    }

    void add_expert(Pool& pool, int64_t expert, const std::vector<Choice>& choices) const {
        Matrix inputs = gathered, activated = inner;
        int64_t rows = inputs.rows = activated.rows = choices.size();
        activated.columns = intermediate_size;
        for_each_row(pool, rows, x.columns, [&](int64_t row, int) {
            std::copy_n(x[choices[row].row], x.columns, inputs[row]);
        });
        const Packed* gate_up = moved(gate_ups, expert * gate_up_bytes);
        const Packed* down = moved(downs, expert * down_bytes);
        Linear{inner, inputs, gate_up, nullptr, activation, true}.run(pool);
        Linear{result, activated, down, nullptr, Activation::identity, false}.run(pool);
        for_each_row(pool, rows, x.columns, [&](int64_t row, int) {
            auto [target, share] = choices[row];
            float *to = out[target], *from = result[row];
            for (int64_t i = 0, end = out.columns; i < end; i++) to[i] += share * from[i];
        });
    }
};

}  // namespace

EXPORT_KERNEL(experts, Experts);
