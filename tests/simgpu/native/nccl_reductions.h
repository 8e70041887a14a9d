// NCCL's data types and its arithmetic. Nothing here needs the library's lock.
#pragma once

#include <string>
#include <vector>

#include "nccl_api.h"
#include "races.h"

namespace simgpu {

size_t item_bytes(ncclDataType_t type);

// How the ranks' values are combined. It is a copy, so it outlives ncclRedOpDestroy.
class Reduction {
 public:
  Reduction(ncclRedOp_t op, ncclDataType_t type, int rank_count);

  // Returns a name that is equal on ranks whose reductions match.
  std::string name() const;

  // Returns the device memory that contribution() reads beside its input.
  Span factor_span() const;

  // Returns this rank's values as its peers are to combine them.
  std::string contribution(const void* input, size_t count) const;

  // Combines the contributions in the order of the ranks.
  void combine(const std::vector<std::string>& contributions, void* output) const;

  // The factor of a pre-multiplied sum. It is either copied from the host, or read on the GPU when the kernel runs.
  struct Factor {
    std::string on_host;
    const void* on_device = nullptr;
  };

 private:
  ncclRedOp_t op;
  ncclDataType_t type;
  int rank_count;
  std::optional<Factor> factor;
};

}  // namespace simgpu
