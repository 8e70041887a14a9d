// An event holds a position in a stream.
#include <chrono>

#include "devices.h"
#include "graphs.h"
#include "streams.h"

using namespace simgpu;

struct CUevent_st {
  using Time = std::chrono::steady_clock::time_point;

  int device;
  bool is_timed;
  std::optional<Position> position = {};
  std::shared_ptr<Time> reached_at = {};  // The job that sets it may outlive the event.
};

namespace {

cudaError_t check_host_may_ask(cudaEvent_t event) {
  if (event->position && event->position->graph) {
    return fail(cudaErrorCapturedEvent);
  }
  return check_no_capture_forbids_call();
}

}  // namespace

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  open_context(current_device());
  *event = new CUevent_st{.device = current_device(), .is_timed = !(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle);
  if (stream.device != event->device) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  if (event->is_timed) {
    event->reached_at = std::make_shared<CUevent_st::Time>();
    run_or_enqueue(lock, stream, [time = event->reached_at] { *time = std::chrono::steady_clock::now(); });
  }
  event->position = stream.end();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock lock = take_lock();
  return event->position ? wait_on_stream(find_stream(handle), *event->position) : cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock = take_lock();
  cudaError_t error = check_host_may_ask(event);
  if (error != cudaSuccess || !event->position) {
    return error;
  }
  return query(*event->position);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = take_lock();
  cudaError_t error = check_host_may_ask(event);
  if (error != cudaSuccess || !event->position) {
    return error;
  }
  Position position = *event->position;  // Another thread may record the event again during the wait.
  return wait_on_host(lock, position);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Lock lock = take_lock();
  for (cudaEvent_t event : {start, end}) {
    if (!event->is_timed || !event->position) {
      return fail(cudaErrorInvalidResourceHandle);
    }
    if (!event->position->is_reached()) {
      return cudaErrorNotReady;
    }
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->reached_at - *start->reached_at).count();
  return cudaSuccess;
}
