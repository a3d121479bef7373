// Kernels that treat each row separately, such as norms, rope and gathers.
#include <cmath>
#include <functional>

#include "activation.h"
#include "kernel.h"
#include "norm.h"
#include "rope.h"

namespace {

struct Norm {
    Matrix out, x;
    const float *weight, *bias;  // a layer norm has a bias, and an RMS norm none
    int64_t size;
    double eps;

    void run(ThreadPool& pool) const {
        for_each_row(pool, x.live_rows(pool), x.columns, [&](int64_t row, int) {
            if (bias) return layer_norm(out[row], x[row], weight, bias, size, eps);
            for (int64_t i = 0; i < x.columns; i += size)
                rms_norm(out[row] + i, x[row] + i, weight, size, eps);
        });
    }
};

// Adds the residual and normalises the sum. With no weight, it only adds.
struct AddNorm {
    Matrix out, sum, x, residual;
    const float *weight, *bias;
    double eps;

    void run(ThreadPool& pool) const {
        for_each_row(pool, x.live_rows(pool), x.columns, [&](int64_t row, int) {
            std::transform(x[row], x[row] + x.columns, residual[row], sum[row], std::plus<float>());
            if (bias) layer_norm(out[row], sum[row], weight, bias, x.columns, eps);
            else if (weight) rms_norm(out[row], sum[row], weight, x.columns, eps);
        });
    }
};

// Computes `outer * function(inner * x)`, times `up` if that has data.
struct Activate {
    Matrix out, x, up;
    Activation function;
    double inner, outer;

    void run(ThreadPool& pool) const {
        for_each_row(pool, x.live_rows(pool), x.columns, [&](int64_t row, int) {
            for (int64_t i = 0; i < x.columns; i += LANES) {
                Vec scaled = load_first(x[row] + i, x.columns - i, 0) * float(inner);
                Vec result = activate(function, scaled) * float(outer);
                if (up.data) result *= load_first(up[row] + i, x.columns - i, 0);
                store_first(out[row] + i, x.columns - i, result);
            }
        });
    }
};

// Multiplies by `y`, which may have one row or one column in place of all.
struct Multiply {
    Matrix out, x, y;

    void run(ThreadPool& pool) const {
        for_each_row(pool, x.live_rows(pool), x.columns, [&](int64_t row, int) {
            const float *from = x[row], *end = from + x.columns, *factors = y[y.rows > 1 ? row : 0];
            if (y.columns > 1) std::transform(from, end, factors, out[row], std::multiplies<>());
            else std::transform(from, end, out[row], [y = *factors](float x) { return x * y; });
        });
    }
};

struct Rope {
    Matrix out, x;
    const float* table;
    const int32_t* positions;
    int64_t head_size;

    void run(ThreadPool& pool) const {
        for_each_row(pool, x.live_rows(pool), x.columns, [&](int64_t row, int) {
            for (int64_t i = 0; i < x.columns; i += head_size)
                rotate(out[row] + i, x[row] + i, table + positions[row] * head_size, head_size, 1);
        });
    }
};

struct MeanRows {
    Matrix out, x;
    const int32_t *starts, *ends;

    void run(ThreadPool& pool) const {
        for_each_row(pool, out.rows, x.rows * x.columns / out.rows, [&](int64_t row, int) {
            float *mean = out[row], *end = mean + x.columns, count = ends[row] - starts[row];
            std::fill(mean, end, 0.f);
            for (int64_t added = starts[row]; added < ends[row]; added++)
                std::transform(mean, end, x[added], mean, std::plus<float>());
            std::transform(mean, end, mean, [count](float sum) { return sum / count; });
        });
    }
};

// Gathers rows of any 4-byte type. With no indices, it copies.
struct TakeRows {
    Matrix out, x;
    const int32_t* indices;

    void run(ThreadPool& pool) const {
        for_each_row(pool, out.rows, out.columns, [&](int64_t row, int) {
            std::memcpy(out[row], x[indices ? indices[row] : row], out.columns * sizeof(float));
        });
    }
};

// Rewrites rows of a table of any 4-byte type. With masks, the type must be float.
struct PutSparseRows {
    Matrix table;
    const int32_t* slots;
    const uint32_t* masks;
    const int32_t *entry_slots, *entry_tokens, *entry_values;
    int64_t rows, entries;

    void run(ThreadPool& pool) const {
        for_each_row(pool, rows, table.columns, [&](int64_t row, int) {
            float* values = table[slots[row]];
            if (!masks) return std::fill(values, values + table.columns, 0.f);
            const uint32_t* word = masks + row * ceil_div(table.columns, 32);
            for (int64_t first = 0; first < table.columns; first += 32, word++) {
                int count = std::min<int64_t>(32, table.columns - first);
                for (int bit = 0; bit < count; bit++)
                    values[first + bit] = *word >> bit & 1 ? 0.f : -INFINITY;
            }
        });
        for (int64_t i = 0; i < entries; i++)
            std::memcpy(table[entry_slots[i]] + entry_tokens[i], entry_values + i, sizeof(float));
    }
};

struct FillTokens {
    int32_t* out;
    const int32_t *token_ids, *last_tokens;
    int64_t count;

    void run(ThreadPool&) const {
        for (int64_t i = 0; i < count; i++)
            out[i] = token_ids[i] < 0 ? last_tokens[-1 - token_ids[i]] : token_ids[i];
    }
};

}  // namespace

EXPORT_KERNEL(norm, Norm);
EXPORT_KERNEL(add_norm, AddNorm);
EXPORT_KERNEL(activate, Activate);
EXPORT_KERNEL(multiply, Multiply);
EXPORT_KERNEL(rope, Rope);
EXPORT_KERNEL(mean_rows, MeanRows);
EXPORT_KERNEL(take_rows, TakeRows);
EXPORT_KERNEL(put_sparse_rows, PutSparseRows);
EXPORT_KERNEL(fill_tokens, FillTokens);
