// What the whole library shares: one lock, waiting, and CUDA's errors.
//
// A function that PyTorch or Python calls takes the lock. Every other function expects its caller to hold it, unless
// its comment says otherwise. A kernel runs without it.
//
// Global containers are made with `new` and never destroyed, since threads still use them while the process exits.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>

namespace simgpu {

using Lock = std::unique_lock<std::mutex>;

Lock take_lock();

// Calls `wait` without Python's lock, which the kernels written in Python need. The caller holds no lock of ours.
void without_python_lock(const std::function<void()>& wait);

// Blocks until `is_over` returns true. It is asked again after each announce_progress().
void wait_until(Lock& lock, const std::function<bool()>& is_over);
void announce_progress();

// Returns `error`, and keeps it for this thread's next cudaGetLastError().
cudaError_t fail(cudaError_t error);

// Stops all kernels for good, as a failed assertion does on a GPU. Later calls that wait return `reason`.
void stop_kernels(cudaError_t reason);

// Returns cudaSuccess while kernels may run. It needs no lock.
cudaError_t reason_for_stop();

}  // namespace simgpu
