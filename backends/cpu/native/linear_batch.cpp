// Many small matmuls in one round of the thread pool, and `HeadLinear`, which is such a batch.
#include <new>

#include "linear.h"

namespace {

// More rows would read the weights again anyway, and each thread keeps a packed copy of its own.
constexpr int64_t TASK_ROWS = 120;
// Fewer rows take as long as this many, since they wait for memory.
constexpr int64_t MEMORY_BOUND_ROWS = 8;
// In weights. A task packs its inputs anew, which must stay a small part of it.
constexpr int64_t SMALLEST_TASK = 1 << 16;

int64_t cost_per_panel(const Linear& linear) {
    return std::max(linear.x.rows, MEMORY_BOUND_ROWS) * linear.x.columns;
}

// Each task takes a fixed share of the work that is left. So most stream a whole matrix, and the
// last are short enough for the threads to finish together.
std::vector<Linear> plan_tasks(const std::vector<Linear>& linears, int threads) {
    std::vector<Linear> blocks, tasks;
    int64_t left = 0;
    for (const Linear& linear : linears) {
        for (int64_t i = 0, count = ceil_div(linear.x.rows, TASK_ROWS); i < count; i++) {
            blocks.push_back(linear.some_rows(Partition(linear.x.rows, count, i)));
            left += cost_per_panel(blocks.back()) * linear.num_panels();
        }
    }
    if (threads == 1) return blocks;
    for (const Linear& block : blocks) {
        const int64_t cost = cost_per_panel(block), panels = block.num_panels();
        const int64_t fewest = ceil_div(SMALLEST_TASK, block.x.columns * PANEL);
        for (int64_t first = 0, count; first < panels; first += count, left -= count * cost) {
            count = std::min(std::max(left / (2 * threads * cost), fewest), panels - first);
            tasks.push_back(block.some_panels(first, count));
        }
    }
    return tasks;
}

struct HeadLinear {
    Matrix out, x;
    WeightStack weights;
    int64_t heads;

    void run(ThreadPool& pool) const {
        const int64_t rows = x.live_rows(pool), depth = x.columns / heads;
        const int64_t size = out.columns / heads, padded = round_up(size, PANEL);
        Matrix results = out;
        if (padded != size) {  // a head's last panel would overwrite the next head
            results.stride = heads * padded;
            results.data = pool.partial_scratch.floats(rows * results.stride);
        }
        std::vector<Linear> linears;
        for (int64_t head = 0; head < heads; head++)
            linears.push_back({{results.data + head * padded, rows, padded, results.stride},
                               {x.data + head * depth, rows, depth, x.stride},
                               weights.matrix(head), nullptr, Activation::identity, false});
        run_batch(pool, linears);
        if (padded == size) return;
        for_each_row(pool, rows, out.columns, [&](int64_t row, int) {
            for (int64_t head = 0; head < heads; head++)
                std::copy_n(results[row] + head * padded, size, out[row] + head * size);
        });
    }
};

}  // namespace

void run_batch(ThreadPool& pool, const std::vector<Linear>& linears) {
    const std::vector<Linear> tasks = plan_tasks(linears, pool.threads());
    std::atomic<bool> is_out_of_memory{false};
    pool.for_each(tasks.size(), [&](int64_t index, int thread) {
        try {
            tasks[index].run(pool.solo(thread));
        } catch (const std::bad_alloc&) {  // it must not leave a worker
            is_out_of_memory = true;
        }
    });
    if (is_out_of_memory) throw std::bad_alloc();
}

EXPORT_KERNEL(head_linear, HeadLinear);
