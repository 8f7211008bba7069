// Scratch memory and threads for the kernels.
#pragma once

#include <sched.h>

#include <new>

#include "cpu/openmp.h"
#include "cpu/simd.h"

namespace lite {
namespace {

// Uninitialised memory on a cache-line boundary. It can throw, so create it outside parallel_for.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size)
      : data_(static_cast<T*>(operator new(size * sizeof(T), kAlignment))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, kAlignment); }
  T* operator+(Index offset) const { return data_ + offset; }
  T& operator[](Index offset) const { return data_[offset]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

template <class T>
inline void fill(T* to, Index n, T value) {
  for (Index i = 0; i < n; ++i) to[i] = value;
}

template <class T>
inline void copy(const T* from, Index n, T* to) {
  for (Index i = 0; i < n; ++i) to[i] = from[i];
}

// Sets this thread's flush-to-zero mode for the object's lifetime. The kernels don't need subnormal
// results, which cost x86 processors up to a hundred cycles each.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Calls body(thread, team_size) on each thread of a team of at most `threads`.
template <class Body>
void run_team(int threads, const Body& body) {
  const auto run = [&](int thread, int team_size) {
    [[maybe_unused]] const FlushSubnormals flush;
    body(thread, team_size);
  };
  if (threads < 2) return run(0, 1);
  const openmp::Callback callback = [](const void* context, int thread, int team_size) {
    (*static_cast<decltype(&run)>(context))(thread, team_size);
  };
  openmp::run_team(threads, callback, &run);
}

// Calls body(task, thread) for each task, with thread < threads. Each thread gets a contiguous
// range of tasks, the same in every call and in torch's own loops, so their data stays in one
// core's cache.
template <class Body>
void parallel_for(Index task_count, int threads, const Body& body) {
  run_team(task_count < 2 ? 1 : threads, [&](int thread, int team_size) {
    const Index end = ceil_div((thread + 1) * task_count, team_size);
    for (Index task = ceil_div(thread * task_count, team_size); task < end; ++task)
      body(task, thread);
  });
}

// A count that threads share. An increment publishes the thread's earlier writes to those who wait.
class alignas(64) Counter {
 public:
  // Returns the previous count.
  Index increment() { return __atomic_fetch_add(&count_, 1, __ATOMIC_RELEASE); }
  void wait_until(Index count) const {
    while (__atomic_load_n(&count_, __ATOMIC_ACQUIRE) < count) sched_yield();
  }

 private:
  Index count_ = 0;
};

// Calls body(round * round_size + task, thread) for each task of each round, without barriers. A
// task may wait for one of an earlier round. Two threads share a range of tasks and start from its
// two ends, so the faster takes more while most tasks stay on the same core in every round.
// `tickets` must hold `threads` counters.
template <class Body>
void parallel_for_rounds(Index round_count, Index round_size, int threads, Counter* tickets,
                         const Body& body) {
  for (int thread = 0; thread < threads; ++thread) tickets[thread] = {};
  run_team(threads, [&](int thread, int team_size) {
    const int first_thread = thread / 2 * 2;
    const Index begin = first_thread * round_size / team_size;
    const Index end = min(first_thread + 2, team_size) * round_size / team_size;
    Index round = 0, taken = 0;  // this thread's tasks in that round
    while (begin < end) {
      const Index next_round = tickets[first_thread].increment() / (end - begin);
      if (next_round >= round_count) break;
      if (next_round != round) taken = 0;
      round = next_round;
      body(round * round_size + (thread == first_thread ? begin + taken : end - 1 - taken), thread);
      ++taken;
    }
  });
}

}  // namespace
}  // namespace lite
