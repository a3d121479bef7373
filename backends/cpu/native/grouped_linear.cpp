// The matmul by grouped weights: how it is cut into tasks, K blocks and microkernel tiles.
#include "grouped_microkernel.h"
#include "linear.h"

namespace {

constexpr int64_t TILE_ROWS = GROUPED_TILE_ROWS;
// The most rows for which levels are unpacked in registers.
constexpr int PACKED_ROWS = TILE_ROWS / 2;
// A block of rows shares each unpacked K block. Its inputs should stay in the L2 cache, and its
// sums in the L1.
constexpr int64_t MIN_BLOCK_ROWS = 48, MAX_BLOCK_ROWS = 132, BLOCK_BYTES = 400 << 10;
// Bounds the rounded copy of the activations.
constexpr int64_t ROWS_PER_PASS = 1024;
constexpr int64_t PREFETCH_AHEAD_BYTES = 4096;

template <class Level, int GROUP>
struct GroupedMatmul : Linear {
    using Tile = GroupedTile<Level, GROUP>;
    using Inputs = typename Tile::Inputs;

    const GroupedWeights& matrix = *reinterpret_cast<const GroupedWeights*>(weights);
    const GroupedPanels panels{matrix, x.columns};
    const int64_t kblocks = panels.kblocks, row_bytes = kblocks * sizeof(Inputs);

    void run(ThreadPool& pool) const {
        int64_t rows = x.live_rows(pool), passes = ceil_div(rows, ROWS_PER_PASS);
        if (rows > 0 && rows <= TILE_ROWS) return multiply_few_rows(pool, rows);
        for (int64_t pass = 0; pass < passes; pass++) multiply(pool, Partition(rows, passes, pass));
    }

    // Each thread rounds the inputs for itself, which takes less time than waiting for another.
    void multiply_few_rows(ThreadPool& pool, int64_t rows) const {
        const int64_t copy = round_up(rows * row_bytes, CACHE_LINE);
        float* copies = pool.thread_scratch.floats(pool.threads() * copy / sizeof(float));
        pool.with_queues(num_panels(), [&](WorkQueue& queue, int thread) {
            auto inputs = reinterpret_cast<Inputs*>(add_bytes(copies, thread * copy));
            for (int64_t row = 0; row < rows; row++) round_inputs(inputs + row, rows, input(row));
            with_codes(matrix.codes, [&](auto CODES) {
                if constexpr (std::is_same_v<Level, RoundedLevel<CODES>>) {
                    with_constant<PACKED_ROWS>(rows, [&](auto ROWS) {
                        for (int64_t panel; queue.take(panel);)
                            multiply_packed<CODES, ROWS>(inputs, panel);
                    });
                }
            });
            // The queue is empty by now, unless no kernel above fitted.
            for (int64_t panel; queue.take(panel);) multiply_unpacked(inputs, 0, rows, panel);
        });
    }

    // Rows are rounded once, and a task is a block of them against one panel.
    void multiply(ThreadPool& pool, Partition rows) const {
        const int64_t most = std::clamp(BLOCK_BYTES / row_bytes, MIN_BLOCK_ROWS, MAX_BLOCK_ROWS);
        const int64_t tiles = ceil_div(rows.size(), TILE_ROWS);
        const int64_t blocks = ceil_div(tiles, most / TILE_ROWS), columns = num_panels();
        auto rows_of = [&](int64_t block) {
            Partition range(tiles, blocks, block);
            int64_t first = range.begin * TILE_ROWS;
            return std::pair(first, std::min(range.end * TILE_ROWS, rows.size()) - first);
        };
        // As [block][K block][row], which is the order of reading.
        auto inputs = reinterpret_cast<Inputs*>(
            pool.shared_scratch.floats(rows.size() * row_bytes / sizeof(float)));
        for_each_row(pool, rows.size(), x.columns, [&](int64_t row, int) {
            auto [first, count] = rows_of(((row / TILE_ROWS + 1) * blocks - 1) / tiles);
            round_inputs(inputs + first * kblocks + row - first, count, input(rows.begin + row));
        });
        pool.for_each_queued(blocks * columns, [&](int64_t task, int) {
            auto [first, count] = rows_of(task / columns);
            multiply_unpacked(inputs + first * kblocks, rows.begin + first, count, task % columns);
        });
    }

    // Rounds one row into its `Inputs` for each K block, which lie `stride` apart.
    void round_inputs(Inputs* to, int64_t stride, const float* row) const {
        const int32_t* order = matrix.order();
        const int zero = zero_level(matrix);
        for (int64_t first = 0; first < x.columns; first += GROUPED_DEPTH, to += stride) {
            const int count = std::min<int64_t>(GROUPED_DEPTH, x.columns - first);
            const int padded = round_up(count, CHUNK);
            float gathered[GROUPED_DEPTH];
            const bool is_in_place = !order && count == padded;
            if (!is_in_place) {
                for (int i = 0; i < count; i++)
                    gathered[i] = row[order ? order[first + i] : first + i];
                std::fill(gathered + count, gathered + padded, 0.f);
            }
            to->fill(is_in_place ? row + first : gathered, padded, zero);
        }
    }

    // Calls `body(tile, layout, kblock, is_last)` for each K block, with its factors unpacked.
    template <class Body>
    INLINE void for_each_kblock(const Inputs* inputs, Vec* sums, int64_t panel,
                                const Body& body) const {
        UnpackedFactors<GROUP> factors;
        Tile tile{&factors, inputs};
        tile.has_offsets = matrix.has_offsets();
        for (int64_t index = 0; index < kblocks; index++) {
            const KBlockLayout& layout = panels.layout(index);
            const char* kblock = panels.at(first_panel + panel, index);
            factors.unpack(matrix, layout, kblock);
            tile.chunks = layout.chunks;
            tile.resume = index > 0;
            tile.sums = sums;
            tile.prefetch = kblock + layout.bytes + PREFETCH_AHEAD_BYTES;
            body(tile, layout, kblock, index + 1 == kblocks);
        }
    }

    // Has `calls` tiles prefetch a K block between them, and does now what they have no room for.
    static INLINE void share_prefetches(Tile& tile, int bytes, int calls, int lines_per_chunk) {
        const int slots = calls * tile.chunks;
        for (; bytes > slots * lines_per_chunk * CACHE_LINE; bytes -= CACHE_LINE) {
            __builtin_prefetch(tile.prefetch);
            tile.prefetch += CACHE_LINE;
        }
        tile.prefetch_step = (bytes + slots - 1) / slots;
    }

    // The memory-bound case.
    template <Codes CODES, int ROWS>
    void multiply_packed(const Inputs* inputs, int64_t panel) const {
        using Levels = PackedLevels<Level, CODES>;
        constexpr int LINES = ceil_div(Levels::CHUNK_BYTES + 2 * PANEL, CACHE_LINE);
        Vec sums[2 * ROWS];
        for_each_kblock(inputs, sums, panel, [&](Tile& tile, auto& layout, auto kblock, bool) {
            share_prefetches(tile, layout.bytes, 1, LINES);
            tile.template multiply<ROWS, LINES>(Levels{kblock, 0});
            tile.x += ROWS;
        });
        epilogue(sums, 0, ROWS, panel);
    }

    void multiply_unpacked(const Inputs* inputs, int64_t first_row, int64_t rows,
                           int64_t panel) const {
        constexpr int LINES = ceil_div(sizeof(Level) == 1 ? LANES : 2 * LANES, 4);
        UnpackedLevels<Level> levels;
        Vec sums[2 * MAX_BLOCK_ROWS];
        for_each_kblock(inputs, sums, panel, [&](Tile& tile, auto& layout, auto kblock, bool last) {
            share_prefetches(tile, layout.bytes, ceil_div(rows, TILE_ROWS), LINES);
            levels.unpack(matrix, layout, kblock);
            for (int64_t row = 0, count; row < rows; row += count) {
                // The last two tiles share what is left, since one of few rows is slow.
                int64_t left = rows - row;
                count = left <= TILE_ROWS ? left : std::min(TILE_ROWS, (left + 1) / 2);
                if (last) prefetch_outputs(first_row + row, count, panel);
                with_constant<TILE_ROWS>(
                    count, [&](auto ROWS) { tile.template multiply<ROWS, LINES>(levels); });
                if (last) epilogue(tile.sums, first_row + row, count, panel);
                tile.x += count;
                tile.sums += 2 * count;
            }
        });
    }
};

template <class Level>
void run_with(const Linear& linear, int group, ThreadPool& pool) {
    if (group == CHUNK) GroupedMatmul<Level, CHUNK>{linear}.run(pool);
    else GroupedMatmul<Level, SMALLEST_GROUP>{linear}.run(pool);
}

}  // namespace

void grouped_linear(const Linear& linear, ThreadPool& pool) {
    const auto& matrix = *reinterpret_cast<const GroupedWeights*>(linear.weights);
    if (matrix.input_type == DType::int8) run_with<int8_t>(linear, matrix.group(), pool);
    else if (matrix.input_type == DType::int16) run_with<int16_t>(linear, matrix.group(), pool);
    else run_with<float>(linear, matrix.group(), pool);
}
