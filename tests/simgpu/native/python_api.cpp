// The functions that library.py calls. Python's lock is released during each.
#include <algorithm>
#include <chrono>
#include <thread>

#include "nccl_kernels.h"

using namespace simgpu;

namespace {

// Runs the Python job with this number. A job in a graph runs at every replay, so Python must keep it.
using PythonRunner = void (*)(long job, bool is_in_graph);

// At exit, kernels get this long to finish, since a real GPU would be done with them long before.
constexpr std::chrono::seconds EXIT_GRACE{2};

// Waits for `is_over`, which is asked with the lock held, but no longer than `limit`.
void poll_at_most(std::chrono::nanoseconds limit, const std::function<bool()>& is_over) {
  auto deadline = std::chrono::steady_clock::now() + limit;
  poll_until([&] {
    Lock lock = take_lock();
    return is_over() || std::chrono::steady_clock::now() >= deadline;
  });
}

}  // namespace

extern "C" {

void simgpu_launch(cudaStream_t handle, int device, const char* name, const Span* spans, size_t span_count,
                   PythonRunner run, long job) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle, device);
  bool is_in_graph = stream.graph != nullptr;
  declare_kernel(stream, name, {spans, spans + span_count});
  run_or_enqueue(lock, stream, [=] { run(job, is_in_graph); });
}

void simgpu_sleep(cudaStream_t handle, int device, long microseconds) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle, device);
  declare_kernel(stream, "sleep", {});
  enqueue(stream, [=] {
    poll_at_most(std::chrono::microseconds(microseconds), [] { return reason_for_stop() != cudaSuccess; });
  });
}

bool simgpu_is_idle(cudaStream_t handle, int device) {
  Lock lock = take_lock();
  return find_stream(handle, device).is_idle();
}

// Waits for a stream without ordering anything after it, since a real GPU would not have waited.
void simgpu_catch_up(cudaStream_t handle, int device) {
  Lock lock = take_lock();
  Position end = find_stream(handle, device).end();
  wait_until(lock, [&] { return end.is_reached() || reason_for_stop() != cudaSuccess; });
}

void simgpu_fail_assertion() {
  Lock lock = take_lock();
  stop_kernels(cudaErrorAssert);
}

// A thread that is inside PyTorch when Python shuts down would abort the process, so the streams stop before that.
void simgpu_shut_down() {
  poll_at_most(EXIT_GRACE, [] {
    return reason_for_stop() != cudaSuccess || std::ranges::all_of(all_streams(), &Stream::is_idle);
  });
  Lock lock = take_lock();
  if (std::ranges::all_of(all_streams(), &Stream::is_idle)) {
    return;
  }
  stop_kernels(cudaErrorCudartUnloading);
  lock.unlock();
  poll_at_most(EXIT_GRACE, [] { return std::ranges::none_of(all_streams(), &Stream::is_running_a_job); });
}

size_t simgpu_race_count() {
  Lock lock = take_lock();
  return found_races().size();
}

// The text is valid until this thread asks again.
const char* simgpu_race(size_t index) {
  thread_local std::string text;
  Lock lock = take_lock();
  text = found_races().at(index);
  return text.c_str();
}

void simgpu_set_races_expected(bool are_expected) {
  Lock lock = take_lock();
  set_races_expected(are_expected);
}

size_t simgpu_launch_count() {
  Lock lock = take_lock();
  return launch_records().size();
}

LaunchRecord simgpu_launch_record(size_t index) {
  Lock lock = take_lock();
  return launch_records().at(index);
}

int simgpu_communicator_count() {
  Lock lock = take_lock();
  return all_communicators().size();
}

void simgpu_fail_communicator(int id) {
  Lock lock = take_lock();
  all_communicators().at(id)->state = ncclRemoteError;
}

}  // extern "C"
