// A matmul by packed weights, alone or in a batch, and what its implementations share.
#pragma once

#include "activation.h"
#include "panels.h"

struct Linear {
    Matrix out;  // its rows hold whole panels
    Matrix x;
    const PackedWeights* weights;
    const float* bias;  // in the order of the panels' outputs, or null
    Activation activation;
    int64_t gated;  // a panel is LANES gates and their ups, and gives activation(gate) * up
    const int32_t* gathered_rows = nullptr;  // if set, input `i` is row `gathered_rows[i]` of `x`
    int64_t first_panel = 0;  // the panel of `weights` at which `out` and `bias` begin

    void run(ThreadPool& pool) const;

    int64_t panel_columns() const { return gated ? LANES : PANEL; }
    int64_t num_panels() const { return out.columns / panel_columns(); }
    const float* input(int64_t row) const { return x[gathered_rows ? gathered_rows[row] : row]; }

    Linear some_rows(Partition rows) const {
        Linear part = *this;
        part.out.data = out[rows.begin];
        part.out.rows = part.x.rows = rows.size();
        if (gathered_rows) part.gathered_rows += rows.begin;
        else part.x.data = x[rows.begin];
        return part;
    }

    Linear some_panels(int64_t first, int64_t count) const {
        Linear part = *this;
        part.out.data += first * panel_columns();
        part.out.columns = count * panel_columns();
        if (bias) part.bias += first * PANEL;
        part.first_panel += first;
        return part;
    }

    INLINE void prefetch_outputs(int64_t first_row, int64_t rows, int64_t panel) const {
        for (int64_t row = first_row; row < first_row + rows; row++) {
            __builtin_prefetch(out[row] + panel * panel_columns(), 1);
            if (!gated) __builtin_prefetch(out[row] + panel * PANEL + LANES, 1);
        }
    }

    // Writes a tile's `sums`, [rows][2], with the bias and the activation.
    void epilogue(const Vec* sums, int64_t first_row, int64_t rows, int64_t panel) const {
        for (int64_t row = 0; row < rows; row++) {
            Vec low = sums[2 * row], high = sums[2 * row + 1];
            if (bias) {
                low += load(bias + panel * PANEL);
                high += load(bias + panel * PANEL + LANES);
            }
            float* to = out[first_row + row];
            if (gated) {
                store(to + panel * LANES, activate(activation, low) * high);
            } else {
                store(to + panel * PANEL, activate(activation, low));
                store(to + panel * PANEL + LANES, activate(activation, high));
            }
        }
    }
};

// Packed matrices of one shape, one after another, such as those of a layer's experts.
struct WeightStack {
    const PackedWeights* matrices;
    int64_t matrix_bytes;
    const float* biases;  // or null
    int64_t bias_size;

    const PackedWeights* matrix(int64_t i) const { return add_bytes(matrices, i * matrix_bytes); }
    const float* bias(int64_t i) const { return biases ? biases + i * bias_size : nullptr; }
};

// Runs independent matmuls on all their rows, in one round of the pool.
void run_batch(ThreadPool& pool, const std::vector<Linear>& linears);
