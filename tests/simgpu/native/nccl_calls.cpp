// NCCL's collectives, sends and receives.
#include <numeric>

#include "nccl_kernels.h"
#include "nccl_reductions.h"

using namespace simgpu;

namespace {

using Messages = std::vector<std::string>;

std::string describe_items(size_t count, ncclDataType_t type) {
  return std::to_string(count) + " items of type " + std::to_string(type);
}

// Every rank sends every rank a message, if only an empty one. So no rank finishes before all have started.
Call collective(const std::string& kind, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  Call call{kind, count, comm, stream, Channel::collective, kind + " of " + describe_items(count, type)};
  call.receivers.resize(comm->size);
  std::iota(call.receivers.begin(), call.receivers.end(), 0);
  call.senders = call.receivers;
  return call;
}

Call point_to_point(const std::string& kind, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  std::string label = "a send or receive of " + std::to_string(count * item_bytes(type)) + " bytes";
  return {kind, count, comm, stream, Channel::point_to_point, label};
}

bool is_rank(int rank, ncclComm_t comm) {
  return rank >= 0 && rank < comm->size;
}

const char* part_of(const void* buffer, size_t part_bytes, int index) {
  return static_cast<const char*>(buffer) + index * part_bytes;
}

std::string copy_of(const void* buffer, size_t bytes) {
  return std::string(static_cast<const char*>(buffer), bytes);
}

void concatenate(const Messages& messages, void* output) {
  char* next = static_cast<char*>(output);
  for (const std::string& message : messages) {
    next += message.copy(next, message.size());
  }
}

}  // namespace

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * item_bytes(type);
  Reduction reduction(op, type, comm->size);
  Call call = collective("ncclAllReduce", count, type, comm, stream);
  call.label += " by " + reduction.name();
  call.spans = {reads(input, bytes), reduction.factor_span(), writes(output, bytes)};
  call.make_message = [=](int) { return reduction.contribution(input, count); };
  call.use_messages = [=](const Messages& messages) { reduction.combine(messages, output); };
  return submit(std::move(call));
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  if (!is_rank(root, comm)) {
    return ncclInvalidArgument;
  }
  size_t bytes = count * item_bytes(type);
  Reduction reduction(op, type, comm->size);
  Call call = collective("ncclReduce", count, type, comm, stream);
  call.label += " by " + reduction.name() + " to rank " + std::to_string(root);
  call.spans = {reads(input, bytes), reduction.factor_span(), writes(output, comm->rank == root ? bytes : 0)};
  call.make_message = [=](int receiver) { return reduction.contribution(input, receiver == root ? count : 0); };
  call.use_messages = [=](const Messages& messages) { reduction.combine(messages, output); };
  return submit(std::move(call));
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * item_bytes(type);
  Reduction reduction(op, type, comm->size);
  Call call = collective("ncclReduceScatter", count, type, comm, stream);
  call.label += " by " + reduction.name();
  call.spans = {reads(input, bytes * comm->size), reduction.factor_span(), writes(output, bytes)};
  call.make_message = [=](int receiver) { return reduction.contribution(part_of(input, bytes, receiver), count); };
  call.use_messages = [=](const Messages& messages) { reduction.combine(messages, output); };
  return submit(std::move(call));
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (!is_rank(root, comm)) {
    return ncclInvalidArgument;
  }
  size_t bytes = count * item_bytes(type);
  size_t input_bytes = comm->rank == root ? bytes : 0;
  bool is_output_kept = comm->rank == root && input == output;
  Call call = collective("ncclBroadcast", count, type, comm, stream);
  call.label += " from rank " + std::to_string(root);
  call.spans = {reads(input, input_bytes), writes(output, is_output_kept ? 0 : bytes)};
  call.make_message = [=](int receiver) {
    return copy_of(input, receiver == root && is_output_kept ? 0 : input_bytes);
  };
  call.use_messages = [=](const Messages& messages) { concatenate(messages, output); };
  return submit(std::move(call));
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = count * item_bytes(type);
  Call call = collective("ncclAllGather", count, type, comm, stream);
  call.spans = {reads(input, bytes), writes(output, bytes * comm->size)};
  call.make_message = [=](int) { return copy_of(input, bytes); };
  call.use_messages = [=](const Messages& messages) { concatenate(messages, output); };
  return submit(std::move(call));
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  if (!is_rank(root, comm)) {
    return ncclInvalidArgument;
  }
  size_t bytes = count * item_bytes(type);
  Call call = collective("ncclGather", count, type, comm, stream);
  call.label += " to rank " + std::to_string(root);
  call.spans = {reads(input, bytes), writes(output, comm->rank == root ? bytes * comm->size : 0)};
  call.make_message = [=](int receiver) { return copy_of(input, receiver == root ? bytes : 0); };
  call.use_messages = [=](const Messages& messages) { concatenate(messages, output); };
  return submit(std::move(call));
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t bytes = count * item_bytes(type);
  Call call = collective("ncclAlltoAll", count, type, comm, stream);
  call.spans = {reads(input, bytes * comm->size), writes(output, bytes * comm->size)};
  call.make_message = [=](int receiver) { return copy_of(part_of(input, bytes, receiver), bytes); };
  call.use_messages = [=](const Messages& messages) { concatenate(messages, output); };
  return submit(std::move(call));
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (!is_rank(peer, comm)) {
    return ncclInvalidArgument;
  }
  size_t bytes = count * item_bytes(type);
  Call call = point_to_point("ncclSend", count, type, comm, stream);
  call.spans = {reads(input, bytes)};
  call.receivers = {peer};
  call.make_message = [=](int) { return copy_of(input, bytes); };
  return submit(std::move(call));
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  if (!is_rank(peer, comm)) {
    return ncclInvalidArgument;
  }
  Call call = point_to_point("ncclRecv", count, type, comm, stream);
  call.spans = {writes(output, count * item_bytes(type))};
  call.senders = {peer};
  call.use_messages = [=](const Messages& messages) { concatenate(messages, output); };
  return submit(std::move(call));
}
