#include "graphs.h"

#include <cuda.h>
#include <unistd.h>

#include <set>

#include "devices.h"

struct CUgraphExec_st {
  const simgpu::Graph* graph;
};

namespace simgpu {
namespace {

auto& open_captures = *new std::set<Graph*>;
unsigned long long capture_count = 0;
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

}  // namespace

cudaError_t join_capture(Stream& stream, Graph* graph) {
  if (!graph) {
    return fail(cudaErrorStreamCaptureIsolation);
  }
  if (!open_captures.contains(graph)) {
    return fail(cudaErrorInvalidValue);
  }
  if (stream.graph) {
    return fail(cudaErrorStreamCaptureMerge);
  }
  if (stream.is_default()) {
    return fail(cudaErrorStreamCaptureImplicit);
  }
  stream.graph = graph;
  graph->streams.push_back(&stream);
  return cudaSuccess;
}

// The rule is that of cudaThreadExchangeStreamCaptureMode, in cuda_runtime_api.h.
cudaError_t check_no_capture_forbids_call() {
  if (thread_capture_mode == cudaStreamCaptureModeRelaxed) {
    return cudaSuccess;
  }
  for (const Graph* graph : open_captures) {
    bool forbids_own_thread = graph->mode != cudaStreamCaptureModeRelaxed;
    bool forbids_others = graph->mode == cudaStreamCaptureModeGlobal && thread_capture_mode == graph->mode;
    if (graph->capturing_thread == gettid() ? forbids_own_thread : forbids_others) {
      return fail(cudaErrorStreamCaptureUnsupported);
    }
  }
  return cudaSuccess;
}

}  // namespace simgpu

using namespace simgpu;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

// The driver numbers the modes as the runtime does.
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  auto exchanged = static_cast<cudaStreamCaptureMode>(*mode);
  std::swap(exchanged, thread_capture_mode);
  *mode = static_cast<CUstreamCaptureMode>(exchanged);
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle);
  if (stream.is_default()) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  if (stream.graph) {
    return fail(cudaErrorIllegalState);
  }
  capture_count++;
  stream.graph = new Graph{.id = capture_count, .mode = mode, .capturing_thread = gettid(), .streams = {&stream}};
  open_captures.insert(stream.graph);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* captured) {
  Lock lock = take_lock();
  Stream& origin = find_stream(handle);
  Graph* graph = origin.graph;
  if (!graph) {
    return fail(cudaErrorIllegalState);
  }
  bool are_all_joined = true;
  for (Stream* stream : graph->streams) {
    are_all_joined &= origin.clock.at(stream->id) == stream->clock.at(stream->id);
    stream->graph = nullptr;
  }
  graph->streams.clear();
  open_captures.erase(graph);
  *captured = are_all_joined ? graph : nullptr;
  return are_all_joined ? cudaSuccess : fail(cudaErrorStreamCaptureUnjoined);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependency_count) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle);
  open_context(stream.device);
  *status = stream.graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (stream.graph && id) {
    *id = stream.graph->id;
  }
  if (stream.graph && graph) {
    *graph = stream.graph;
  }
  if (dependency_count) {
    *dependency_count = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

// PyTorch asks only for the count, to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  Lock lock = take_lock();
  *count = graph->jobs.size();
  return nodes ? fail(cudaErrorNotSupported) : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = new CUgraphExec_st{graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  Lock lock = take_lock();
  Stream& stream = find_stream(handle);
  declare_kernel(stream, "a graph's replay", executable->graph->spans);
  for (const Job& job : executable->graph->jobs) {
    enqueue(stream, job);
  }
  return cudaSuccess;
}

// The graph is kept, since its executable form and its events point to it.
cudaError_t cudaGraphDestroy(cudaGraph_t) {
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
