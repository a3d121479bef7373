// Writing weights into panels, and reading rows of a table back out.
#include "panels.h"

#include <vector>

namespace {

// `count` values as float32, then zeros to the end of a vector.
INLINE void widen_run(float* to, const void* source, FloatType type, int64_t first, int64_t count) {
    with_type(type, [&](auto kind) {
        using Source = decltype(kind);
        const Source* from = static_cast<const Source*>(source) + first;
        int64_t whole = count / LANES * LANES;
        for (int64_t i = 0; i < whole; i += LANES) store(to + i, load(from + i));
        if (whole == count) return;
        Source padded[LANES] = {};
        std::copy(from + whole, from + count, padded);
        store(to + whole, load(padded));
    });
}

// For each of `blocks` runs of rows, the mean of each column's squares. Every row is first divided
// by the geometric mean of its nonzero magnitudes, which no scaling of a few columns dominates.
struct ColumnEnergies {
    double* out;  // [blocks][depth], zeros at first. float32 would not hold every square
    const void* source;
    FloatType source_type;
    int64_t rows, depth, blocks;

    void run(Pool& pool) const {
        const int64_t padded = round_up(depth, LANES);
        float* scratch = pool.thread_scratch.floats(pool.threads() * padded);
        pool.for_each_in_runs(blocks, [&](int64_t block, int thread) {
            Share own(rows, blocks, block);
            double* sums = out + block * depth;
            int counted = 0;
            for (int64_t row = own.begin; row < own.end; row++) {
                widen_run(scratch + thread * padded, source, source_type, row * depth, depth);
                counted += add_row(sums, scratch + thread * padded);
            }
            for (int64_t i = 0; counted && i < depth; i++) sums[i] /= counted;
        });
    }

    // False if the row says nothing of its columns: it is all zeros, or not finite.
    bool add_row(double* __restrict sums, const float* __restrict row) const {
        constexpr int DROPPED_BITS = 20;  // the upper bits of a float are nearly its logarithm
        Bits logs{}, nonzeros{};
        Ints largest{};
        for (int64_t i = 0; i < depth; i += LANES) {
            Ints magnitudes = Ints(load(row + i)) & 0x7FFFFFFF;
            logs += Bits(magnitudes >> DROPPED_BITS);
            nonzeros -= Bits(magnitudes != 0);
            largest = larger(magnitudes, largest);
        }
        int32_t count = sum_lanes(nonzeros);
        if (count == 0 || !(max_magnitude(Vec(largest)) < INF)) return false;
        int32_t mean = std::max<int64_t>(1, (int64_t(sum_lanes(logs)) << DROPPED_BITS) / count);
        const double inverse = 1.0 / read_as<float>(&mean);
        for (int64_t i = 0, end = depth; i < end; i++)
            sums[i] += (row[i] * inverse) * (row[i] * inverse);
        return true;
    }
};

// Writes what comes before the panels.
struct PackHeader {
    Packed* packed;
    FloatType type;
    const float* input_scales;  // null for floats
    int64_t depth;

    void run(Pool&) const {
        packed->type = type;
        if (input_scales) std::copy_n(input_scales, depth, reinterpret_cast<float*>(packed + 1));
    }
};

// Row r of `source` becomes output `first_output + r`, but for a gap of `gap` outputs after each
// LANES rows: that is how a gate and its up matrix come to share panels.
struct Pack {
    const Packed* packed;
    const void* source;
    FloatType source_type;  // that of `packed`, unless that is an integer
    int64_t rows, depth, first_output, gap;

    void run(Pool& pool) const {
        std::vector<float> inverses(round_up(depth, TURN));
        std::transform(packed->input_scales(), packed->input_scales() + depth, inverses.begin(),
                       [](float scale) { return scale ? 1 / scale : 0; });
        with_step(packed->type, [&](auto kind) {
            using Step = std::decay_t<decltype(*kind)>;
            for_each_row(pool, rows, depth, [&, depth = depth](int64_t row, int) {
                int64_t output = first_output + row + row / LANES * gap;
                Step* panel =
                    moved(packed->panels<Step>(depth), output / PANEL * panel_bytes<Step>(depth));
                for_each_step<Step>(depth, [&](int64_t step, int64_t first, int count) {
                    write(panel[step], output % PANEL, row * depth + first, &inverses[first],
                          count);
                });
            });
        });
    }

    template <class Weight>
    INLINE void write(FloatStep<Weight>& step, int output, int64_t first, const float*,
                      int count) const {
        step.write(output, static_cast<const Weight*>(source) + first, count);
    }

    template <class Integer>
    INLINE void write(IntegerStep<Integer>& step, int output, int64_t first, const float* inverses,
                      int count) const {
        float values[GROUP];
        widen_run(values, source, source_type, first, count);
        step.write(output, values, inverses, count);
    }
};

struct Embed {
    Matrix out;
    const Packed* table;
    const int32_t* token_ids;

    void run(Pool& pool) const {
        with_step(table->type, [&](auto kind) {
            using Step = std::decay_t<decltype(*kind)>;
            for_each_row(pool, out.live_rows(pool), out.columns * PANEL, [&](int64_t row, int) {
                int token = token_ids[row];
                auto panel = moved(table->panels<const Step>(out.columns),
                                   token / PANEL * panel_bytes<Step>(out.columns));
                for_each_step<Step>(out.columns, [&](int64_t step, int64_t first, int count) {
                    panel[step].read(token % PANEL, out[row] + first, table->input_scales() + first,
                                     count);
                });
            });
        });
    }
};

}  // namespace

EXPORT int64_t ferrule_packed_bytes(FloatType type, int64_t depth, int64_t panels) {
    int64_t bytes = 0;
    with_step(type, [&](auto kind) { bytes = panel_bytes<std::decay_t<decltype(*kind)>>(depth); });
    return Packed::bytes_before_panels(depth) + panels * bytes;
}

EXPORT_KERNEL(column_energies, ColumnEnergies);
EXPORT_KERNEL(pack_header, PackHeader);
EXPORT_KERNEL(pack, Pack);
EXPORT_KERNEL(embed, Embed);
