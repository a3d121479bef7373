// Writing weights into panels, and reading rows of a table back out.
#include "panels.h"

namespace {

// Row r of `source` becomes output `first_output + r`, but for a gap of `gap` outputs after each
// LANES rows: that is how a gate and its up matrix come to share panels.
struct Pack {
    void* panels;
    const void* source;
    FloatType type, source_type;  // the same, unless `type` is an integer
    int64_t rows, depth, first_output, gap;

    void run(Pool& pool) const {
        with_step(type, [&](auto kind) {
            using Step = std::decay_t<decltype(*kind)>;
            for_each_row(pool, rows, depth, [&, depth = depth](int64_t row, int) {
                int64_t output = first_output + row + row / LANES * gap;
                Step* panel =
                    moved(static_cast<Step*>(panels), output / PANEL * panel_bytes<Step>(depth));
                for_each_step<Step>(depth, [&](int64_t step, int64_t first, int count) {
                    write(panel[step], output % PANEL, row * depth + first, count);
                });
            });
        });
    }

    template <class Weight>
    INLINE void write(FloatStep<Weight>& step, int output, int64_t first, int count) const {
        step.write(output, static_cast<const Weight*>(source) + first, count);
    }

    template <class Integer>
    INLINE void write(IntegerStep<Integer>& step, int output, int64_t first, int count) const {
        float values[GROUP];
        with_type(source_type, [&](auto kind) {
            using Source = decltype(kind);
            const Source* from = static_cast<const Source*>(source) + first;
            int whole = count / LANES * LANES;
            for (int i = 0; i < whole; i += LANES) store(values + i, load(from + i));
            if (whole == count) return;
            Source padded[LANES] = {};
            std::copy(from + whole, from + count, padded);
            store(values + whole, load(padded));
        });
        step.write(output, values, count);
    }
};

struct Embed {
    Matrix out;
    const void* panels;
    FloatType type;
    const int32_t* token_ids;

    void run(Pool& pool) const {
        with_step(type, [&](auto kind) {
            using Step = std::decay_t<decltype(*kind)>;
            for_each_row(pool, out.live_rows(pool), out.columns * PANEL, [&](int64_t row, int) {
                int token = token_ids[row];
                auto panel = moved(static_cast<const Step*>(panels),
                                   token / PANEL * panel_bytes<Step>(out.columns));
                for_each_step<Step>(out.columns, [&](int64_t step, int64_t first, int count) {
                    panel[step].read(token % PANEL, out[row] + first, count);
                });
            });
        });
    }
};

}  // namespace

EXPORT int64_t ferrule_panel_bytes(FloatType type, int64_t depth) {
    int64_t bytes = 0;
    with_step(type, [&](auto kind) { bytes = panel_bytes<std::decay_t<decltype(*kind)>>(depth); });
    return bytes;
}

EXPORT_KERNEL(pack, Pack);
EXPORT_KERNEL(embed, Embed);
