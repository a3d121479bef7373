// The thread pool that kernels run on, with its scratch memory and work stealing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

// Memory that a kernel borrows until it returns. It only grows, and is aligned to a cache line.
class Scratch {
public:
    float* floats(int64_t count);

private:
    struct Free {
        void operator()(float* memory) const { std::free(memory); }
    };
    std::unique_ptr<float, Free> memory_;
    int64_t capacity_ = 0;
};

// The `index`-th range when `total` items are cut into `parts` ranges of nearly equal size.
struct Partition {
    int64_t begin, end;

    Partition(int64_t total, int64_t parts, int64_t index)
        : begin(total * index / parts), end(total * (index + 1) / parts) {}
    int64_t size() const { return end - begin; }
};

// One thread's range of a job's items. When it is empty, the thread steals from a few neighbours.
class WorkQueue {
public:
    struct alignas(64) Cursor {
        std::atomic<int64_t> next;
        int64_t end;
    };

    WorkQueue(Cursor* cursors, int64_t count, int64_t own)
        : cursors_(cursors), count_(count), at_(own), left_(count < 4 ? count : 4) {}

    bool take(int64_t& item) {
        for (; left_ > 0; left_--, at_ = (at_ + 1) % count_) {
            item = cursors_[at_].next.fetch_add(1, std::memory_order_relaxed);
            if (item < cursors_[at_].end) return true;
        }
        return false;
    }

private:
    Cursor* cursors_;
    int64_t count_, at_, left_;
};

// Runs a kernel's tasks on the calling thread and the workers. There is no barrier that all threads
// must reach, so one that is asleep or has lost its core holds up only a task that it has begun.
class ThreadPool {
public:
    explicit ThreadPool(int threads);
    ~ThreadPool();

    int threads() const { return int(workers_.size()) + 1; }

    // Calls `body(task, thread)` for each task, lowest first, and returns when all are done.
    template <class Body>
    void for_each(int64_t tasks, const Body& body) {
        if (tasks <= 1 || workers_.empty()) {
            for (int64_t task = 0; task < tasks; task++) body(task, 0);
            return;
        }
        dispatch(tasks, &body, [](const void* body, int64_t task, int thread) {
            (*static_cast<const Body*>(body))(task, thread);
        });
    }

    // Calls `body(queue, thread)` once for each `WorkQueue`, for items that are best done in order.
    template <class Body>
    void with_queues(int64_t items, const Body& body) {
        int64_t queues = items < threads() ? items : threads();
        for (int64_t index = 0; index < queues; index++) {
            Partition range(items, queues, index);
            cursors_[index].next.store(range.begin, std::memory_order_relaxed);
            cursors_[index].end = range.end;
        }
        for_each(queues, [&](int64_t index, int thread) {
            WorkQueue queue(cursors_.data(), queues, index);
            body(queue, thread);
        });
    }

    // Calls `body(item, thread)` for each item, handing them out as `with_queues` does.
    template <class Body>
    void for_each_queued(int64_t items, const Body& body) {
        with_queues(items, [&](WorkQueue& queue, int thread) {
            for (int64_t item; queue.take(item);) body(item, thread);
        });
    }

    // Returns a pool with no workers and no padding rows, on which a task can run a whole kernel.
    ThreadPool& solo(int thread);

    Scratch shared_scratch, partial_scratch, thread_scratch;
    // Rows from here on are padding: kernels leave their floats as they are.
    int64_t live_rows = 0;

private:
    using Invoke = void (*)(const void* body, int64_t task, int thread);

    void dispatch(int64_t tasks, const void* body, Invoke invoke);
    void run_unclaimed(int thread);
    bool await_tasks();
    void stop();

    // These three are read only after a claim, and the job cannot end before that task does.
    alignas(64) const void* body_ = nullptr;
    Invoke invoke_ = nullptr;
    int64_t tasks_ = 0;
    std::atomic<int64_t> unclaimed_{0};
    alignas(64) std::atomic<int64_t> unfinished_{0};
    alignas(64) std::atomic<int> sleepers_{0};
    bool stopping_ = false;
    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<WorkQueue::Cursor> cursors_;
    std::vector<std::unique_ptr<ThreadPool>> solos_;
    std::vector<std::thread> workers_;
};
