#include "host_order.h"

#include <unistd.h>

namespace simgpu {
namespace {

auto& seen_by_host = *new Clock;
auto& seen_by_any_thread = *new Clock;
// This is null until a possible watchdog has seen something. It counts if that thread turns out to do work.
thread_local Clock* seen_by_this_thread = nullptr;
thread_local bool is_working_thread = false;

}  // namespace

void note_finished(const Clock& clock) {
  seen_by_any_thread.merge(clock);
  if (is_working_thread || gettid() == getpid()) {
    seen_by_host.merge(clock);
    return;
  }
  if (!seen_by_this_thread) {
    seen_by_this_thread = new Clock;
  }
  seen_by_this_thread->merge(clock);
}

void note_working_thread() {
  if (!is_working_thread && seen_by_this_thread) {
    seen_by_host.merge(*seen_by_this_thread);
  }
  is_working_thread = true;
}

const Clock& finished_for_host() {
  return seen_by_host;
}

const Clock& finished_for_any_thread() {
  return seen_by_any_thread;
}

}  // namespace simgpu
