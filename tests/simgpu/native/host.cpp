#include "host.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <utility>

// These are weak because the library is also loaded into programs that are not Python.
extern "C" {
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void* thread_state);
}

namespace simgpu {
namespace {

std::mutex library_mutex;
auto& progress = *new std::condition_variable;
std::atomic<cudaError_t> stop_reason = cudaSuccess;
thread_local cudaError_t last_error = cudaSuccess;

// A forked child frees tensors, so it must not inherit the lock from a thread that it lacks.
[[gnu::constructor]] void hold_lock_across_forks() {
  auto lock = [] { library_mutex.lock(); };
  auto unlock = [] { library_mutex.unlock(); };
  pthread_atfork(lock, unlock, unlock);
}

}  // namespace

Lock take_lock() {
  return Lock(library_mutex);
}

void without_python_lock(const std::function<void()>& wait) {
  bool holds_python_lock = Py_IsInitialized && Py_IsInitialized() && PyGILState_Check();
  if (!holds_python_lock) {
    wait();
    return;
  }
  void* thread_state = PyEval_SaveThread();
  wait();
  PyEval_RestoreThread(thread_state);
}

void wait_until(Lock& lock, const std::function<bool()>& is_over) {
  if (is_over()) {
    return;
  }
  lock.unlock();
  without_python_lock([&] {
    Lock waiting = take_lock();
    progress.wait(waiting, is_over);
  });
  lock.lock();
}

void announce_progress() {
  progress.notify_all();
}

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

void stop_kernels(cudaError_t reason) {
  stop_reason = reason;
  announce_progress();
}

cudaError_t reason_for_stop() {
  return stop_reason;
}

}  // namespace simgpu

cudaError_t cudaGetLastError() {
  return std::exchange(simgpu::last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return simgpu::last_error;
}
