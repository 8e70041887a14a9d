// A CUDA graph is the list of jobs that were launched during its capture.
//
// Its kernels are checked against each other while they are captured. A replay counts as one kernel that makes all of
// their accesses.
#pragma once

#include "streams.h"

struct CUgraph_st {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  int capturing_thread;
  std::vector<simgpu::Stream*> streams;  // These are being captured, so the list is empty afterwards.
  std::vector<simgpu::Job> jobs = {};
  std::vector<simgpu::Span> spans = {};
  simgpu::AccessHistory history = {};
};

namespace simgpu {

using Graph = CUgraph_st;

// Draws a stream into the capture of an event that it waits for. `graph` is null if that event is in no capture.
cudaError_t join_capture(Stream& stream, Graph* graph);

// Fails if a capture forbids the calling thread to ask about events.
cudaError_t check_no_capture_forbids_call();

}  // namespace simgpu
