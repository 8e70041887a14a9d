// Making, splitting and ending NCCL's communicators.
#pragma once

#include <atomic>

#include "nccl_api.h"
#include "nccl_mailbox.h"
#include "streams.h"

// A communicator is never deleted, since kernels that are still queued point to it.
struct ncclComm {
  int id;  // This counts the communicators of this process from 0.
  int size;
  int rank;
  int device;
  bool is_blocking;
  simgpu::Mailbox mailbox;

  std::atomic<ncclResult_t> state = ncclSuccess;  // This is what ncclCommGetAsyncError reports.
  std::atomic<bool> is_aborted = false;
  int split_count = 0;
  int running_kernel_count = 0;
  std::optional<simgpu::Position> last_kernel = {};

  // Says whether to stop waiting for peers. It needs no lock.
  bool should_give_up() const;
};

namespace simgpu {

using Communicator = ncclComm;

// Every communicator that this process has made, in the order of their ids.
const std::vector<Communicator*>& all_communicators();

// Prints why a call fails, as NCCL does under NCCL_DEBUG=WARN. It needs no lock.
void warn(const Communicator& communicator, const std::string& problem);

}  // namespace simgpu
