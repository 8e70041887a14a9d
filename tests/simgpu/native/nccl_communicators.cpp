#include "nccl_communicators.h"

#include <cstdio>
#include <cstdlib>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include "devices.h"

namespace simgpu {
namespace {

auto& communicators = *new std::vector<Communicator*>;

std::string read_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool is_blocking(const ncclConfig_t* config, bool by_default) {
  bool is_given = config && config->blocking != NCCL_CONFIG_UNDEF_INT;
  return is_given ? config->blocking : by_default;
}

Communicator* make_communicator(const std::string& folder, int size, int rank, int device, bool is_blocking) {
  Lock lock = take_lock();
  open_context(device);
  int id = communicators.size();
  communicators.push_back(new Communicator{id, size, rank, device, is_blocking, Mailbox(folder, rank)});
  return communicators.back();
}

// Runs a step that waits for peers or kernels. A communicator that does not block runs it on a thread, and reports
// ncclInProgress meanwhile. Neither the caller nor the step holds the lock.
ncclResult_t run_step(Communicator* communicator, std::function<ncclResult_t()> step) {
  if (communicator->is_blocking) {
    return step();
  }
  communicator->state = ncclInProgress;
  std::thread([=] { communicator->state = step(); }).detach();
  return ncclInProgress;
}

// Returns every rank's text, or nothing if the communicator is aborted first.
std::optional<std::vector<std::string>> gather_on_host(Communicator& communicator, const std::string& text) {
  for (int peer = 0; peer < communicator.size; peer++) {
    communicator.mailbox.send(Channel::setup, peer, "setup", text);
  }
  std::vector<std::string> texts;
  for (int peer = 0; peer < communicator.size; peer++) {
    std::string path = communicator.mailbox.expect(Channel::setup, peer);
    std::optional<Message> message;
    poll_until([&] {
      message = Mailbox::take(path);
      return message || communicator.should_give_up();
    });
    if (!message) {
      return std::nullopt;
    }
    texts.push_back(message->data);
  }
  return texts;
}

ncclResult_t meet_peers(Communicator& communicator, const std::string& own_gpu, bool may_share_gpus) {
  auto gpus = gather_on_host(communicator, own_gpu);
  if (!gpus) {
    return ncclInternalError;
  }
  if (!may_share_gpus && std::set(gpus->begin(), gpus->end()).size() < gpus->size()) {
    warn(communicator, "two ranks use the same GPU, and NCCL_MULTI_RANK_GPU_ENABLE is not 1");
    return ncclInvalidUsage;
  }
  return ncclSuccess;
}

// The ranks of one color are ordered by their keys, and then by their ranks in the parent.
ncclResult_t split(Communicator& parent, int color, int key, bool is_blocking, Communicator** child) {
  parent.split_count++;
  auto choices = gather_on_host(parent, std::to_string(color) + " " + std::to_string(key));
  if (!choices) {
    return ncclInternalError;
  }
  if (color == NCCL_SPLIT_NOCOLOR) {
    return ncclSuccess;
  }
  int size = 0;
  int rank = 0;
  for (int peer = 0; peer < parent.size; peer++) {
    int peer_color;
    int peer_key;
    std::istringstream(choices->at(peer)) >> peer_color >> peer_key;
    if (peer_color == color) {
      size++;
      rank += std::pair(peer_key, peer) < std::pair(key, parent.rank);
    }
  }
  std::string name = "split" + std::to_string(parent.split_count) + "-color" + std::to_string(color);
  *child = make_communicator(parent.mailbox.folder + "/" + name, size, rank, parent.device, is_blocking);
  return ncclSuccess;
}

ncclResult_t wait_for_kernels(Communicator& communicator) {
  Lock lock = take_lock();
  std::optional<Position> last = communicator.last_kernel;
  if (last && !last->graph) {
    wait_until(lock, [&] { return last->is_reached() || communicator.should_give_up(); });
    query(*last);
  }
  return ncclSuccess;
}

}  // namespace

const std::vector<Communicator*>& all_communicators() {
  return communicators;
}

void warn(const Communicator& communicator, const std::string& problem) {
  std::fprintf(stderr, "simgpu: NCCL rank %d of %d: %s\n", communicator.rank, communicator.size, problem.c_str());
}

}  // namespace simgpu

using namespace simgpu;

bool Communicator::should_give_up() const {
  return is_aborted || reason_for_stop() != cudaSuccess;
}

// The id names the folder in which the ranks meet.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "nccl-%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  std::string folder = read_variable("SIMGPU_FOLDER") + "/" + id.internal;
  Communicator* communicator = make_communicator(folder, size, rank, current_device(), is_blocking(config, true));
  *made = communicator;
  std::string gpu = read_variable("NCCL_HOSTID") + "/" + std::to_string(physical_device(current_device()));
  bool may_share_gpus = read_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  return run_step(communicator, [=] { return meet_peers(*communicator, gpu, may_share_gpus); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  *child = NCCL_COMM_NULL;
  bool child_is_blocking = is_blocking(config, parent->is_blocking);
  return run_step(parent, [=] { return split(*parent, color, key, child_is_blocking, child); });
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return run_step(communicator, [=] { return wait_for_kernels(*communicator); });
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  return wait_for_kernels(*communicator);
}

// The running kernel ends with its work undone, and those that are still queued do nothing.
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  Lock lock = take_lock();
  communicator->is_aborted = true;
  announce_progress();
  wait_until(lock, [&] { return communicator->running_kernel_count == 0; });
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  *state = communicator->state;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t communicator, int* size) {
  *size = communicator->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return ncclSuccess;
}
