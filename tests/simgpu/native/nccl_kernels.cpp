#include "nccl_kernels.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "memory.h"

namespace simgpu {
namespace {

auto& records = *new std::vector<LaunchRecord>;
long nccl_kernel_count = 0;
thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;

// A call whose kernel is running.
class Transfer {
 public:
  explicit Transfer(const Call& call) : call(call) {
    Mailbox& mailbox = call.communicator->mailbox;
    for (int receiver : call.receivers) {
      sent_paths.push_back(mailbox.send(call.channel, receiver, call.label, call.make_message(receiver)));
    }
    for (int sender : call.senders) {
      expected_paths.push_back(mailbox.expect(call.channel, sender));
    }
  }

  // Does what can be done without waiting, and returns whether the call has finished.
  bool advance() {
    while (!is_mismatched && received.size() < expected_paths.size()) {
      if (!receive_next()) {
        return false;
      }
    }
    // A send lasts until its receive runs, as a real one does if it is larger than NCCL's buffers.
    if (call.channel == Channel::point_to_point && !sent_paths.empty()) {
      return !std::filesystem::exists(sent_paths.front());
    }
    return !is_mismatched;
  }

 private:
  bool receive_next() {
    std::optional<Message> message = Mailbox::take(expected_paths[received.size()]);
    if (!message) {
      return false;
    }
    if (message->label != call.label) {
      // Real NCCL hangs or gives wrong numbers. The simulator always hangs, and says why.
      std::string sender = std::to_string(call.senders[received.size()]);
      warn(*call.communicator, "this rank runs " + call.label + ", but rank " + sender + " runs " + message->label);
      is_mismatched = true;
      return false;
    }
    received.push_back(std::move(message->data));
    if (received.size() == expected_paths.size()) {
      call.use_messages(received);
    }
    return true;
  }

  const Call& call;
  std::vector<std::string> sent_paths;
  std::vector<std::string> expected_paths;
  std::vector<std::string> received;
  bool is_mismatched = false;
};

void run_nccl_kernel(Communicator& communicator, const std::vector<Call>& calls) {
  Lock lock = take_lock();
  if (communicator.should_give_up()) {
    return;
  }
  communicator.running_kernel_count++;
  lock.unlock();
  std::vector<Transfer> transfers(calls.begin(), calls.end());
  poll_until([&] {
    bool have_all_finished = true;
    for (Transfer& transfer : transfers) {
      have_all_finished &= transfer.advance();
    }
    return have_all_finished || communicator.should_give_up();
  });
  lock.lock();
  communicator.running_kernel_count--;
}

void record_launch(const Call& call, const Stream& stream) {
  int peer = -1;
  if (call.channel == Channel::point_to_point) {
    peer = call.senders.empty() ? call.receivers.front() : call.senders.front();
  }
  LaunchRecord record = {
      .kind = {},
      .count = call.count,
      .peer = peer,
      .communicator = call.communicator->id,
      .kernel = nccl_kernel_count,
      .stream = call.stream,
      .priority = stream.priority,
      .thread_id = gettid(),
  };
  call.kind.copy(record.kind, sizeof record.kind - 1);
  records.push_back(record);
}

// As in NCCL, the kernel runs on the first call's stream, and the other calls' streams are joined to it on both sides.
// It also waits for the communicator's previous kernel, whichever stream that was on.
ncclResult_t launch_nccl_kernel(Communicator& communicator, const std::vector<Call>& calls) {
  Lock lock = take_lock();
  Stream& stream = find_stream(calls.front().stream, communicator.device);
  std::vector<Span> spans;
  for (const Call& call : calls) {
    if (wait_on_stream(stream, find_stream(call.stream, communicator.device).end()) != cudaSuccess) {
      return ncclUnhandledCudaError;
    }
    spans.insert(spans.end(), call.spans.begin(), call.spans.end());
    record_launch(call, stream);
  }
  if (communicator.last_kernel && communicator.last_kernel->graph == stream.graph) {
    wait_on_stream(stream, *communicator.last_kernel);
  }
  std::string others = calls.size() > 1 ? " and the rest of its group" : "";
  declare_kernel(stream, calls.front().kind + others, spans);
  enqueue(stream, [&communicator, calls] { run_nccl_kernel(communicator, calls); });
  nccl_kernel_count++;
  communicator.last_kernel = stream.end();
  for (const Call& call : calls) {
    wait_on_stream(find_stream(call.stream, communicator.device), stream.end());
  }
  return ncclSuccess;
}

ncclResult_t check_call(const Call& call) {
  Lock lock = take_lock();
  const Communicator& communicator = *call.communicator;
  if (communicator.state == ncclInProgress) {
    warn(communicator, call.kind + " was called before the communicator was ready");
    return ncclInvalidArgument;
  }
  if (find_stream(call.stream, communicator.device).device != communicator.device) {
    warn(communicator, call.kind + " got a stream that is not on the communicator's GPU");
    return ncclUnhandledCudaError;
  }
  for (const Span& span : call.spans) {
    cudaPointerAttributes memory = describe_pointer(span.start);
    if (span.bytes && (memory.type != cudaMemoryTypeDevice || memory.device != communicator.device)) {
      warn(communicator, call.kind + " got memory that is not on the communicator's GPU");
      return ncclInvalidArgument;
    }
  }
  return ncclSuccess;
}

}  // namespace

ncclResult_t submit(Call call) {
  ncclResult_t result = check_call(call);
  if (result != ncclSuccess) {
    return result;
  }
  ncclGroupStart();
  grouped_calls.push_back(std::move(call));
  return ncclGroupEnd();
}

const std::vector<LaunchRecord>& launch_records() {
  return records;
}

}  // namespace simgpu

using namespace simgpu;

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) {
    return ncclInvalidUsage;
  }
  group_depth--;
  if (group_depth > 0) {
    return ncclSuccess;
  }
  std::vector<Call> calls = std::exchange(grouped_calls, {});
  while (!calls.empty()) {
    Communicator* communicator = calls.front().communicator;
    auto is_on_it = [&](const Call& call) { return call.communicator == communicator; };
    auto others = std::stable_partition(calls.begin(), calls.end(), is_on_it);
    ncclResult_t result = launch_nccl_kernel(*communicator, {calls.begin(), others});
    if (result != ncclSuccess) {
      return result;
    }
    calls.erase(calls.begin(), others);
  }
  return ncclSuccess;
}
