// Sharing work between XLA's threads. Who does a task never changes its arithmetic, so no result depends on them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <new>
#include <numeric>
#include <thread>
#include <vector>

#include "simd.h"

namespace moe {

// The calling thread, and `size - 1` helpers that `schedule` calls in.
struct Team {
  Index size = 1;
  std::function<void(std::function<void()>)> schedule = nullptr;

  // The caller works too, and waits only for tasks that have begun. So a busy pool cannot cause a deadlock.
  void for_each(Index count, const std::function<void(Index)>& task) const {
    if (size == 1 || count == 1) {
      for (Index index = 0; index < count; ++index) task(index);
      return;
    }
    struct Progress {
      std::atomic<Index> begun{0}, done{0};
      std::atomic<bool> out_of_memory{false};
    };
    auto progress = std::make_shared<Progress>();  // A helper may arrive after this call has returned.
    auto work = [progress, count, &task] {
      for (Index index; (index = progress->begun++) < count; ++progress->done) {
        try {
          task(index);
        } catch (const std::bad_alloc&) {
          progress->out_of_memory = true;
        }
      }
    };
    for (Index helper = 1; helper < std::min(size, count); ++helper) schedule(work);
    work();
    while (progress->done < count) std::this_thread::yield();
    if (progress->out_of_memory) throw std::bad_alloc();
  }

  // For light work on each of many rows.
  template <typename Task>
  void for_each_row(Index rows, Task task) const {
    constexpr Index kBatch = 64;
    for_each(ceil_div(rows, kBatch), [&](Index batch) {
      for (Index row = batch * kBatch; row < std::min(rows, (batch + 1) * kBatch); ++row) task(row);
    });
  }

  // A job gets a thread to itself, which keeps its data in one cache, and the largest go first.
  // One that would keep the other threads waiting gets the whole team.
  void share(const std::vector<Index>& costs, const std::function<void(Index, const Team&)>& job) const {
    std::vector<Index> order(costs.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](Index a, Index b) { return costs[a] > costs[b]; });
    Index left = std::accumulate(costs.begin(), costs.end(), Index{0});
    auto next = order.begin();
    for (; next != order.end() && costs[*next] > 1.1 * left / size; ++next) {
      job(*next, *this);
      left -= costs[*next];
    }
    for_each(order.end() - next, [&](Index index) { job(next[index], Team{}); });
  }
};

}  // namespace moe
