// The thread pool's workers, which spin for a moment after each job and then sleep.
#include "thread_pool.h"

#include <chrono>
#include <new>

#include "simd.h"

namespace {

// Long enough to span Python's work between two steps. After it, an idle engine uses no CPU.
constexpr auto SPIN_TIME = std::chrono::milliseconds(1);
constexpr int SPINS_BEFORE_YIELD = 256;

template <class Condition>
bool spin_until(const Condition& holds) {
    for (int spin = 0; spin < SPINS_BEFORE_YIELD; spin++) {
        if (holds()) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
    }
    std::this_thread::yield();  // the thread that is waited for may need this core
    return false;
}

}  // namespace

float* Scratch::floats(int64_t count) {
    if (count > capacity_) {
        capacity_ = 0;
        int64_t grown = round_up(count + count / 2, CACHE_LINE);
        memory_.reset(static_cast<float*>(std::aligned_alloc(CACHE_LINE, grown * sizeof(float))));
        if (!memory_) throw std::bad_alloc();
        capacity_ = grown;
    }
    return memory_.get();
}

ThreadPool::ThreadPool(int threads) : cursors_(threads), solos_(threads) {
    try {
        for (int thread = 1; thread < threads; thread++)
            workers_.emplace_back([this, thread] {
                while (await_tasks()) run_unclaimed(thread);
            });
    } catch (...) {
        stop();
        throw;
    }
}

ThreadPool::~ThreadPool() { stop(); }

ThreadPool& ThreadPool::solo(int thread) {
    if (!solos_[thread]) {
        solos_[thread] = std::make_unique<ThreadPool>(1);
        solos_[thread]->live_rows = INT64_MAX;
    }
    return *solos_[thread];
}

void ThreadPool::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    wake_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int64_t tasks, const void* body, Invoke invoke) {
    body_ = body;
    invoke_ = invoke;
    tasks_ = tasks;
    unfinished_.store(tasks, std::memory_order_relaxed);
    unclaimed_.store(tasks);
    if (sleepers_.load() > 0) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    run_unclaimed(0);
    while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {}
}

void ThreadPool::run_unclaimed(int thread) {
    int64_t finished = 0;
    for (int64_t left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; finished++)
        invoke_(body_, tasks_ - left, thread);
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

bool ThreadPool::await_tasks() {
    auto has_tasks = [&] { return unclaimed_.load() > 0; };
    auto sleep_at = std::chrono::steady_clock::now() + SPIN_TIME;
    while (std::chrono::steady_clock::now() < sleep_at)
        if (spin_until(has_tasks)) return true;
    std::unique_lock lock(mutex_);
    sleepers_++;
    if (!stopping_ && !has_tasks()) wake_.wait(lock);  // once woken, stay awake for the next job
    sleepers_--;
    return !stopping_;
}
