// Device memory and pinned memory are both host memory. A table says which is which.
#pragma once

#include "host.h"

namespace simgpu {

// Returns what kind of memory the pointer is in, and on which device.
cudaPointerAttributes describe_pointer(const void* pointer);

}  // namespace simgpu
