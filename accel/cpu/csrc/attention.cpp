// The library's entry points. It keeps no state, so any thread may call it at any time.

#include <pthread.h>
#include <stdlib.h>

#include "worker.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// Threads take items until none is left, so it does not matter how many of them really start.
struct Queue {
  Job job;
  char* scratch;
  int64_t scratch_bytes;  // of each thread
  int64_t next_thread = 0, next_item = 0;

  static void drain(void* self) {
    Queue& queue = *(Queue*)self;
    auto take = [](int64_t& counter) { return __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); };
    const int64_t thread = take(queue.next_thread);
    if (thread >= queue.job.schedule.threads) return;
    Arena arena = {queue.scratch + thread * queue.scratch_bytes};
    Worker worker(queue.job, arena);
    for (int64_t i; (i = take(queue.next_item)) < queue.job.schedule.count;)
      worker.run(queue.job.items[i]);
  }

  void drain_on_new_threads(pthread_t* others, int wanted) {
    auto work = [](void* self) -> void* { return drain(self), nullptr; };
    int started = 0;
    while (started < wanted && !pthread_create(others + started, nullptr, work, this)) started++;
    drain(this);
    while (started) pthread_join(others[--started], nullptr);
  }
};

// False if there is no memory for its scratch space.
EXPORT bool attend(const Layer& layer, const Step& step, const Call& call) {
  Schedule schedule(layer, step, call.threads);
  Queue queue = {{layer, step, call, schedule}};
  Arena one_thread = {};
  Worker(queue.job, one_thread);
  queue.scratch_bytes = one_thread.used;
  pthread_t* others;
  auto lay_out = [&](Arena arena) {
    queue.job.items = arena.take<Item>(schedule.count);
    queue.job.finished = arena.take<int>(schedule.count);
    queue.job.partials = arena.take<Partial>(schedule.partial_rows);
    queue.job.partial_outs =
        arena.take<float>(schedule.partial_rows * round_up(layer.value_size, LANES));
    queue.scratch = arena.take<char>(schedule.threads * queue.scratch_bytes);
    others = arena.take<pthread_t>(schedule.threads);
    return arena.used;
  };
  void* memory = malloc(lay_out({}) + 64);
  if (!memory) return false;
  lay_out({(char*)round_up((intptr_t)memory, 64)});
  schedule.fill(queue.job.items);
  memset(queue.job.finished, 0, schedule.count * sizeof(int));

  if (schedule.threads == 1)
    Queue::drain(&queue);
  else if (call.run_on_team)  // a team of torch's own size, as changing it would restart threads
    call.run_on_team(Queue::drain, &queue, call.threads, 0);
  else
    queue.drain_on_new_threads(others, schedule.threads - 1);
  write_padding(layer, step, call);
  free(memory);
  return true;
}

// Row i of `rows` goes to slot slots[i] of the cache, if it has one such.
EXPORT void write_cache(const Layer& layer, const Tensor& cache, const Tensor& rows, int64_t size,
                        const int64_t* slots, int64_t count, int64_t blocks) {
  const int64_t bytes = size_of(layer.kv_type),
                run = cache.stride == 1 && rows.stride == 1 ? size : 1;
  for (int64_t i = 0; i < count; i++) {
    if (slots[i] < 0 || slots[i] >= blocks * layer.block_size) continue;
    const int64_t block = slots[i] / layer.block_size, row = slots[i] % layer.block_size;
    for (int64_t head = 0; head < layer.kv_heads; head++) {
      const int64_t to =
          block * cache.block_stride + row * cache.row_stride + head * cache.head_stride;
      const int64_t from = i * rows.row_stride + head * rows.head_stride;
      for (int64_t d = 0; d < size; d += run)
        memcpy(cache.data + (to + d * cache.stride) * bytes,
               rows.data + (from + d * rows.stride) * bytes, run * bytes);
    }
  }
}
