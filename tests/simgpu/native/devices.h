// The simulated GPUs. None of these functions needs the lock.
#pragma once

#include <cstddef>

namespace simgpu {

constexpr int MAX_DEVICES = 16;
constexpr size_t DEVICE_MEMORY_BYTES = size_t{8} << 30;

// Returns the calling thread's device, as CUDA_VISIBLE_DEVICES numbers it.
int current_device();

// Returns a number that two processes share only if they use the same GPU.
int physical_device(int device);

// Notes that the process has used the device. On a real GPU that costs a context, and with it much memory.
void open_context(int device);

}  // namespace simgpu
