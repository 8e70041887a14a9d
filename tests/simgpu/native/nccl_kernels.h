// Turns NCCL's calls into kernels. The calls of one group on one communicator make one kernel, and progress together.
#pragma once

#include "nccl_communicators.h"

namespace simgpu {

// One rank's part in a collective, a send or a receive: the messages that it sends, and what it does with those it gets.
struct Call {
  std::string kind;
  size_t count;
  Communicator* communicator;
  cudaStream_t stream;
  Channel channel;
  std::string label;  // Calls on two ranks match only if their labels are equal.
  std::vector<Span> spans = {};

  std::vector<int> receivers = {};
  std::function<std::string(int receiver)> make_message = {};
  std::vector<int> senders = {};
  std::function<void(const std::vector<std::string>& messages)> use_messages = {};  // They are in the senders' order.
};

// What tests can learn about a call that was launched. library.py has the same structure.
struct LaunchRecord {
  char kind[32];
  size_t count;
  int peer;  // This is -1 for a collective.
  int communicator;
  long kernel;
  cudaStream_t stream;
  int priority;
  int thread_id;
};

// Launches a call, or keeps it for the end of the open group. It takes the lock itself.
ncclResult_t submit(Call call);

const std::vector<LaunchRecord>& launch_records();

}  // namespace simgpu
