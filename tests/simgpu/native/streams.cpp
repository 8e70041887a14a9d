#include "streams.h"

#include <algorithm>
#include <thread>

#include "devices.h"
#include "graphs.h"
#include "host_order.h"

namespace simgpu {
namespace {

// A lower number is a higher priority. Priorities are remembered, and change nothing about when a job runs.
constexpr int LEAST_PRIORITY = 0;
constexpr int GREATEST_PRIORITY = -5;

// The first MAX_DEVICES streams are the default ones, so the id of a default stream is its device.
std::vector<Stream*>& stream_list() {
  static auto& streams = *new std::vector<Stream*>;
  while (std::ssize(streams) < MAX_DEVICES) {
    int device = streams.size();
    streams.push_back(new Stream{.id = device, .device = device, .priority = LEAST_PRIORITY});
  }
  return streams;
}

void run_job(Lock& lock, Stream& stream, const Job& job) {
  stream.is_running_a_job = true;
  lock.unlock();
  job();
  lock.lock();
  stream.is_running_a_job = false;
  stream.finished_count++;
  announce_progress();
}

void serve_stream(Stream* stream) {
  pthread_setname_np(pthread_self(), "simgpu stream");
  Lock lock = take_lock();
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty() && !stream->is_running_a_job; });
    if (reason_for_stop() != cudaSuccess) {
      return;
    }
    Job job = std::move(stream->queue.front());
    stream->queue.pop_front();
    run_job(lock, *stream, job);
  }
}

void block_until_reached(Lock& lock, const Position& position) {
  wait_until(lock, [&] { return position.is_reached() || reason_for_stop() != cudaSuccess; });
}

}  // namespace

bool Position::is_reached() const {
  return stream->finished_count >= job_count;
}

Stream& find_stream(cudaStream_t handle, int device) {
  bool is_default = handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? *stream_list()[device] : *handle;
}

Stream& find_stream(cudaStream_t handle) {
  return find_stream(handle, current_device());
}

const std::vector<Stream*>& all_streams() {
  return stream_list();
}

void declare_kernel(Stream& stream, const std::string& name, const std::vector<Span>& spans) {
  open_context(stream.device);
  note_working_thread();
  stream.clock.merge(finished_for_host());
  stream.clock.tick(stream.id);
  if (stream.graph) {
    stream.graph->history.add(name, stream.id, stream.clock, spans);
    stream.graph->spans.insert(stream.graph->spans.end(), spans.begin(), spans.end());
  } else {
    process_history().add(name, stream.id, stream.clock, spans);
  }
}

void enqueue(Stream& stream, Job job) {
  if (stream.graph) {
    stream.graph->jobs.push_back(std::move(job));
    return;
  }
  stream.queue.push_back(std::move(job));
  stream.queued_count++;
  if (!stream.has_thread) {
    stream.has_thread = true;
    std::thread(serve_stream, &stream).detach();
  }
  stream.has_work.notify_one();
}

void run_or_enqueue(Lock& lock, Stream& stream, Job job) {
  if (!stream.is_idle()) {
    enqueue(stream, std::move(job));
    return;
  }
  stream.queued_count++;
  run_job(lock, stream, job);
  if (!stream.queue.empty()) {  // Another thread has launched in the meantime.
    stream.has_work.notify_one();
  }
}

cudaError_t wait_on_stream(Stream& stream, const Position& position) {
  if (position.graph != stream.graph) {
    cudaError_t error = join_capture(stream, position.graph);
    if (error != cudaSuccess) {
      return error;
    }
  }
  stream.clock.merge(position.clock);
  // A graph needs no wait, since it runs its jobs in the order of their launches.
  if (!stream.graph && position.stream != &stream && !position.is_reached()) {
    enqueue(stream, [position] {
      Lock lock = take_lock();
      block_until_reached(lock, position);
    });
  }
  return cudaSuccess;
}

cudaError_t wait_on_host(Lock& lock, const Position& position) {
  if (!position.graph) {
    note_working_thread();
    block_until_reached(lock, position);
  }
  return query(position);
}

cudaError_t query(const Position& position) {
  if (position.graph) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  if (reason_for_stop() != cudaSuccess) {
    return fail(reason_for_stop());
  }
  if (!position.is_reached()) {
    return cudaErrorNotReady;
  }
  note_finished(position.clock);
  return cudaSuccess;
}

}  // namespace simgpu

using namespace simgpu;

bool Stream::is_default() const {
  return id < MAX_DEVICES;
}

bool Stream::is_idle() const {
  return !graph && finished_count == queued_count;
}

Position Stream::end() {
  return {this, queued_count, clock, graph};
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = LEAST_PRIORITY;
  *greatest = GREATEST_PRIORITY;
  return cudaSuccess;
}

// Every stream acts as if it had cudaStreamNonBlocking, as all of PyTorch's do.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  Lock lock = take_lock();
  open_context(current_device());
  *handle = new Stream{
      .id = static_cast<int>(stream_list().size()),
      .device = current_device(),
      .priority = std::clamp(priority, GREATEST_PRIORITY, LEAST_PRIORITY),
  };
  stream_list().push_back(*handle);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, LEAST_PRIORITY);
}

// The stream is kept, since its jobs still run and events may point to it.
cudaError_t cudaStreamDestroy(cudaStream_t) {
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  Lock lock = take_lock();
  *priority = find_stream(handle).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock = take_lock();
  return query(find_stream(handle).end());
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle);
  open_context(stream.device);
  return wait_on_host(lock, stream.end());
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock = take_lock();
  open_context(current_device());
  std::vector<Position> ends;
  for (Stream* stream : all_streams()) {
    if (stream->device == current_device()) {
      ends.push_back(stream->end());
    }
  }
  for (const Position& end : ends) {
    cudaError_t error = wait_on_host(lock, end);
    if (error != cudaSuccess) {
      return error;
    }
  }
  return cudaSuccess;
}

// PyTorch reaches these two only for a compiled kernel that kernels.py has not replaced.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNoKernelImageForDevice);
}

extern "C" cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNoKernelImageForDevice);
}
