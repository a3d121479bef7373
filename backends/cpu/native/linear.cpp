// Matrix products against packed weights: how they are cut into tasks, blocks and tiles.
#include "linear.h"

#include "integer_tiles.h"

namespace {

// A block of activations stays in a 512 KiB L2 cache. Longer rows are cut into slices.
constexpr int64_t BLOCK_ROWS = 120, SLICE_BYTES = 3200;
// Bounds the sums that wait from one slice to the next.
constexpr int64_t SLICED_OUTPUTS = 128;
// Bounds the gathered copy of the activations.
constexpr int64_t ROWS_AT_ONCE = 1024;

template <class Step>
struct Product : Linear {
    using Inputs = typename Tiles<Step>::Inputs;
    static constexpr int TILE_ROWS = Tiles<Step>::MOST_ROWS;
    static constexpr int BEAT_LINES = ceil_div(Step::BEAT_BYTES, CACHE_LINE);
    static constexpr int BLOCK_TILES = BLOCK_ROWS / TILE_ROWS;

    // Some tiles of gathered rows.
    struct Block {
        const Inputs* inputs;
        int64_t first_row;  // of all that were gathered; `starts` count from there
        int64_t index, tiles = 0, starts[BLOCK_TILES + 1] = {};
    };

    const int64_t panels = out.columns / (gated ? LANES : PANEL);
    const int64_t steps = ceil_div(x.columns, Step::DEPTH);
    const int64_t slices = ceil_div(steps, SLICE_BYTES / sizeof(Inputs));
    const int64_t panel_size = panel_bytes<Step>(x.columns);

    void run(Pool& pool) const {
        int64_t rows = x.live_rows(pool), passes = ceil_div(rows, ROWS_AT_ONCE);
        if (rows > 0 && rows <= TILE_ROWS)
            return with_constant<TILE_ROWS>(rows, [&](auto ROWS) { stream<ROWS>(pool); });
        for (int64_t pass = 0; pass < passes; pass++) multiply(pool, Share(rows, passes, pass));
    }

    const Step* panel(int64_t index) const {
        return moved(weights->panels<const Step>(x.columns), index * panel_size);
    }

    static Inputs* inputs_in(Scratch& scratch, int64_t count) {
        return reinterpret_cast<Inputs*>(scratch.floats(count * sizeof(Inputs) / sizeof(float)));
    }

    // One tile of rows: each weight is read once, and memory sets the pace.
    template <int ROWS>
    void stream(Pool& pool) const {
        constexpr int AHEAD_BYTES = LANES == 16 ? 4096 : 1024;
        // With few rows of narrow vectors, several panels at once keep enough chains in flight to
        // hide their latency. The panels of a group lie far apart, so that each starts where one of
        // the group before it ended. Given several long runs, the hardware prefetches best unaided.
        constexpr int MOST = LANES == 16 ? 1 : std::clamp(TILE_ROWS / ROWS, 1, 4);
        constexpr int PREFETCHES = MOST > 2 ? 0 : BEAT_LINES;
        const int64_t groups = ceil_div(panels, MOST), copy = round_up(ROWS * steps, CACHE_LINE);
        Inputs* copies = inputs_in(pool.thread_scratch, pool.threads() * copy);
        pool.for_each_run(groups, [&](Run& run, int thread) {
            Inputs* inputs = copies + thread * copy;
            gather(inputs, 0, ROWS);
            for (int64_t first; run.take(first);) {
                int64_t count = ceil_div(panels - first, groups);
                Vec sums[2 * ROWS * MOST];
                auto ahead = reinterpret_cast<const char*>(panel(first)) + AHEAD_BYTES;
                Tile<Step> tile{inputs, panel(first),     x.columns, groups * panel_size,
                                ahead,  Step::BEAT_BYTES, sums,      false};
                with_constant<MOST>(count, [&](auto PANELS) {
                    Tiles<Step>::template multiply<ROWS, PANELS, PREFETCHES>(tile);
                });
                for (int64_t p = 0; p < count; p++)
                    finish(sums + p * ROWS * 2, 0, ROWS, first + p * groups);
            }
        });
    }

    // Several tiles of rows, gathered once. A task is a block of tiles against a few panels.
    void multiply(Pool& pool, Share rows) const {
        const int64_t tiles = ceil_div(rows.size(), TILE_ROWS);
        Inputs* inputs = inputs_in(pool.shared_scratch, rows.size() * steps);
        pool.for_each_in_runs(tiles, [&](int64_t index, int) {
            Share tile(rows.size(), tiles, index);
            gather(inputs + tile.begin * steps, rows.begin + tile.begin, tile.size());
        });

        const int64_t blocks = ceil_div(tiles, BLOCK_TILES);
        const int64_t most_panels = slices > 1 ? SLICED_OUTPUTS / PANEL : 1;
        const int64_t task_panels =
            std::clamp<int64_t>(panels * blocks / (8 * pool.threads()), 1, most_panels);
        const int64_t columns = ceil_div(panels, task_panels);
        const int64_t waiting = SLICED_OUTPUTS * BLOCK_ROWS;
        float* scratch = pool.thread_scratch.floats(pool.threads() * waiting);
        pool.for_each_run(blocks * columns, [&](Run& run, int thread) {
            Block block{inputs, rows.begin, -1};
            for (int64_t task; run.take(task);) {
                if (block.index != task / columns) {
                    Share own(tiles, blocks, block.index = task / columns);
                    block.tiles = own.size();
                    for (int64_t t = 0; t <= block.tiles; t++)
                        block.starts[t] = Share(rows.size(), tiles, own.begin + t).begin;
                }
                auto sums = reinterpret_cast<Vec*>(scratch + thread * waiting);
                for (int64_t slice = 0; slice < slices; slice++)
                    multiply_slice(block, Share(panels, columns, task % columns),
                                   Share(steps, slices, slice), sums);
            }
        });
    }

    void multiply_slice(const Block& block, Share some, Share part, Vec* waiting) const {
        Tile<Step> tile{};
        tile.depth = std::min(part.end * Step::DEPTH, x.columns) - part.begin * Step::DEPTH;
        tile.prefetch_step = ceil_div(Step::BEAT_BYTES, block.tiles);
        tile.resume = part.begin > 0;
        tile.sums = waiting;
        const int64_t prefetch_share = panel_bytes<Step>(tile.depth) / block.tiles;
        const bool is_last = part.end == steps;
        for (int64_t index = some.begin; index < some.end; index++) {
            tile.weights = panel(index) + part.begin;
            // Between them, the tiles prefetch the weights that come next.
            const Step* next = index + 1 < some.end ? panel(index + 1) + part.begin
                               : is_last            ? panel(some.end)
                                                    : panel(some.begin) + part.end;
            tile.prefetch = reinterpret_cast<const char*>(next);
            for (int64_t t = 0; t < block.tiles; t++, tile.prefetch += prefetch_share) {
                int64_t first = block.starts[t], rows = block.starts[t + 1] - first;
                tile.x = block.inputs + first * steps + part.begin * rows;
                if (is_last) prefetch_outputs(block.first_row + first, rows, index);
                with_constant<TILE_ROWS>(rows, [&](auto ROWS) {
                    Tiles<Step>::template multiply<ROWS, 1, ceil_div(BEAT_LINES, 2)>(tile);
                });
                if (is_last) finish(tile.sums, block.first_row + first, rows, index);
                if (slices > 1) tile.sums += 2 * rows;
            }
        }
    }

    INLINE void prefetch_outputs(int64_t first_row, int64_t rows, int64_t panel) const {
        for (int64_t row = first_row; row < first_row + rows; row++) {
            __builtin_prefetch(out[row] + panel * (gated ? LANES : PANEL), 1);
            if (!gated) __builtin_prefetch(out[row] + panel * PANEL + LANES, 1);
        }
    }

    // Puts a tile's activations in the form and the order in which its loops read them.
    void gather(Inputs* to, int64_t first_row, int64_t rows) const {
        for (int64_t row = 0; row < rows; row++) {
            const float* from = x[first_row + row];
            for_each_step<Step>(x.columns, [&](int64_t step, int64_t first, int count) {
                to[step * rows + row].fill(from + first, weights->input_scales() + first, count);
            });
        }
    }

    void finish(const Vec* sums, int64_t first_row, int64_t rows, int64_t panel) const {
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

}  // namespace

void Linear::run(Pool& pool) const {
    with_step(weights->type, [&](auto kind) {
        Product<std::decay_t<decltype(*kind)>>{*this}.run(pool);
    });
}

EXPORT_KERNEL(linear, Linear);
