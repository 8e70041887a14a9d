#include "memory.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "devices.h"
#include "host_order.h"
#include "streams.h"

namespace simgpu {
namespace {

// Memory that is full of this byte reads as NaN in every floating-point type, and as -1 in every signed integer.
constexpr int NAN_BYTE = 0xff;

struct Allocation {
  char* start;
  size_t bytes;
  cudaMemoryType type;
  int device;
};

auto& allocations = *new std::map<const char*, Allocation>;
auto& freed_allocations = *new std::vector<Allocation>;

size_t free_bytes_on(int device) {
  size_t free_bytes = DEVICE_MEMORY_BYTES;
  for (const auto& [start, allocation] : allocations) {
    if (allocation.type == cudaMemoryTypeDevice && allocation.device == device) {
      free_bytes -= allocation.bytes;
    }
  }
  return free_bytes;
}

// A real cudaFree waits for the GPU. Here that could deadlock, because the caller holds the lock of PyTorch's allocator
// and kernels need Python's. So freed memory stays mapped until no job is left that could use it.
void unmap_freed_allocations() {
  if (!std::ranges::all_of(all_streams(), &Stream::is_idle)) {
    return;
  }
  Clock finished;
  for (const Stream* stream : all_streams()) {
    finished.merge(stream->clock);
  }
  for (const Allocation& allocation : freed_allocations) {
    process_history().forget(allocation.start, allocation.bytes, finished);
    munmap(allocation.start, allocation.bytes);
  }
  freed_allocations.clear();
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  Lock lock = take_lock();
  open_context(current_device());
  *pointer = nullptr;
  if (bytes == 0) {
    return cudaSuccess;
  }
  if (type == cudaMemoryTypeDevice && bytes > free_bytes_on(current_device())) {
    return fail(cudaErrorMemoryAllocation);
  }
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    return fail(cudaErrorMemoryAllocation);
  }
  char* start = static_cast<char*>(mapped);
  allocations[start] = {start, bytes, type, current_device()};
  lock.unlock();
  std::memset(start, NAN_BYTE, bytes);
  *pointer = start;
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  Lock lock = take_lock();
  if (!pointer) {
    open_context(current_device());
    return cudaSuccess;
  }
  auto entry = allocations.extract(static_cast<char*>(pointer));
  if (!entry) {
    return fail(cudaErrorInvalidValue);
  }
  freed_allocations.push_back(entry.mapped());
  unmap_freed_allocations();
  return cudaSuccess;
}

bool is_pageable(const void* pointer) {
  return describe_pointer(pointer).type == cudaMemoryTypeUnregistered;
}

}  // namespace

cudaPointerAttributes describe_pointer(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  cudaPointerAttributes attributes = {};
  attributes.type = cudaMemoryTypeUnregistered;
  attributes.device = cudaInvalidDeviceId;
  auto next = allocations.upper_bound(address);
  if (next != allocations.begin()) {
    const Allocation& allocation = std::prev(next)->second;
    if (address < allocation.start + allocation.bytes) {
      attributes.type = allocation.type;
      attributes.device = allocation.device;
    }
  }
  return attributes;
}

}  // namespace simgpu

using namespace simgpu;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) {
  return release(pointer);
}

cudaError_t cudaFreeHost(void* pointer) {
  return release(pointer);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  Lock lock = take_lock();
  *free_bytes = free_bytes_on(current_device());
  *total_bytes = DEVICE_MEMORY_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock = take_lock();
  *attributes = describe_pointer(pointer);
  return cudaSuccess;
}

// As in CUDA, the caller may reuse pageable memory at once: a source is staged, and a target is waited for.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle);
  if (is_pageable(target)) {
    declare_kernel(stream, "a copy to the host", {reads(source, bytes)});
    run_or_enqueue(lock, stream, [=] { std::memmove(target, source, bytes); });
    return wait_on_host(lock, stream.end());
  }
  if (is_pageable(source)) {
    auto staged = std::make_shared<std::string>(static_cast<const char*>(source), bytes);
    declare_kernel(stream, "a copy from the host", {writes(target, bytes)});
    run_or_enqueue(lock, stream, [=] { std::memcpy(target, staged->data(), bytes); });
    return cudaSuccess;
  }
  declare_kernel(stream, "cudaMemcpyAsync", {reads(source, bytes), writes(target, bytes)});
  run_or_enqueue(lock, stream, [=] { std::memmove(target, source, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes, cudaStream_t handle) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, handle);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t handle) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle);
  declare_kernel(stream, "cudaMemsetAsync", {writes(target, bytes)});
  run_or_enqueue(lock, stream, [=] { std::memset(target, value, bytes); });
  return cudaSuccess;
}

// PyTorch's caching allocator calls no CUDA function when it hands out or takes back a block. It does tell its profiler,
// so that function is replaced too. See [Note: Watchdogs].
namespace c10 {

struct Device {
  int8_t type;
  int8_t index;
};

// `bytes` is negative for a block that is freed.
void reportMemoryUsageToProfiler(void* block, int64_t bytes, size_t allocated, size_t reserved, Device device) {
  Lock lock = take_lock();
  if (bytes < 0) {
    process_history().forget(block, -bytes, finished_for_any_thread());
  } else {
    note_working_thread();
  }
  lock.unlock();
  static void* pytorch = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  static void* original = dlsym(pytorch, "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
  reinterpret_cast<decltype(&reportMemoryUsageToProfiler)>(original)(block, bytes, allocated, reserved, device);
}

}  // namespace c10
