// A stream is a queue of jobs, and a thread that runs them.
#pragma once

#include <condition_variable>
#include <deque>

#include "host.h"
#include "races.h"

namespace simgpu {

using Job = std::function<void()>;
// CUDA's headers declare this type and leave it undefined, so a cudaStream_t points to one of ours.
using Stream = CUstream_st;

// A place in a stream's queue, which is what an event records.
struct Position {
  Stream* stream;
  long job_count;
  Clock clock;
  CUgraph_st* graph;  // This is the graph that the stream was being captured into, or null.

  bool is_reached() const;
};

// Returns the stream that a handle stands for. The null handle is the default stream of `device`.
Stream& find_stream(cudaStream_t handle, int device);
Stream& find_stream(cudaStream_t handle);
const std::vector<Stream*>& all_streams();

// Checks a kernel's accesses for races. The kernel's job must go to the stream before the lock is released.
void declare_kernel(Stream& stream, const std::string& name, const std::vector<Span>& spans);

// Gives a job to the stream's thread, or to the graph that the stream is being captured into.
void enqueue(Stream& stream, Job job);

// Like enqueue(), but on an idle stream the caller runs the job, which is quicker. The job must not wait for anything.
void run_or_enqueue(Lock& lock, Stream& stream, Job job);

// Makes the stream's later jobs wait for a position in another stream.
cudaError_t wait_on_stream(Stream& stream, const Position& position);

// Blocks the caller until a position is reached, which orders the host's later launches after it.
cudaError_t wait_on_host(Lock& lock, const Position& position);

// Returns cudaErrorNotReady, or else does what wait_on_host() does.
cudaError_t query(const Position& position);

}  // namespace simgpu

struct CUstream_st {
  int id;
  int device;
  int priority;
  simgpu::Clock clock = {};  // This counts the kernels that the next one is ordered after.
  CUgraph_st* graph = nullptr;

  std::deque<simgpu::Job> queue = {};
  std::condition_variable has_work = {};
  long queued_count = 0;
  long finished_count = 0;
  bool is_running_a_job = false;
  bool has_thread = false;

  bool is_default() const;
  bool is_idle() const;
  simgpu::Position end();
};
