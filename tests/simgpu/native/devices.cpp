#include "devices.h"

#include <cuda.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>
#include <vector>

#include "host.h"

namespace simgpu {
namespace {

thread_local int thread_device = 0;
std::atomic<bool> has_context[MAX_DEVICES];

// As in CUDA, the list ends before the first entry of CUDA_VISIBLE_DEVICES that names no GPU.
std::vector<int> read_visible_devices() {
  const char* count = std::getenv("SIMGPU_COUNT");
  std::vector<int> all(count ? std::atoi(count) : 0);
  std::iota(all.begin(), all.end(), 0);
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    return all;
  }
  std::vector<int> visible;
  std::istringstream entries(chosen);
  int entry;
  while (entries >> entry && entry >= 0 && entry < std::ssize(all)) {
    visible.push_back(entry);
    entries.ignore(1, ',');
  }
  return visible;
}

const std::vector<int>& visible_devices() {
  static auto& visible = *new std::vector<int>(read_visible_devices());
  return visible;
}

bool is_device(int device) {
  return device >= 0 && device < std::ssize(visible_devices());
}

CUuuid uuid_of(int device) {
  CUuuid uuid = {};
  uuid.bytes[0] = 1 + physical_device(device);
  return uuid;
}

}  // namespace

int current_device() {
  return thread_device;
}

int physical_device(int device) {
  return visible_devices().at(device);
}

void open_context(int device) {
  has_context[device] = true;
}

}  // namespace simgpu

using namespace simgpu;

CUresult cuInit(unsigned) {
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return is_device(index) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  if (!is_device(device)) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  *uuid = uuid_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  if (!is_device(device)) {
    return CUDA_ERROR_INVALID_DEVICE;
  }
  *flags = 0;
  *is_active = has_context[device];
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices().size();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = thread_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) {
    return fail(cudaErrorInvalidDevice);
  }
  thread_device = device;
  open_context(device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!is_device(device)) {
    return fail(cudaErrorInvalidDevice);
  }
  *properties = {};
  std::strcpy(properties->name, "Simulated GPU");
  properties->uuid = uuid_of(device);
  properties->pciBusID = physical_device(device);
  properties->totalGlobalMem = DEVICE_MEMORY_BYTES;
  // PyTorch chooses features and sizes by these, so they are those of an H100.
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* bus_id, int length, int device) {
  if (!is_device(device)) {
    return fail(cudaErrorInvalidDevice);
  }
  std::snprintf(bus_id, length, "0000:%02x:00.0", physical_device(device));
  return cudaSuccess;
}

// A simulated GPU has none of the optional features that attributes describe.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 0;
  return cudaSuccess;
}

// Without peer access, PyTorch copies between GPUs with cudaMemcpyPeerAsync, and needs no kernel.
cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return cudaSuccess;
}
