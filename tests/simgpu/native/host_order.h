// What the host knows to have finished.
//
// [Note: Watchdogs]
// Once the host has seen a kernel finish, all later launches are ordered after it. A watchdog sees every kernel finish
// sooner or later, but no launch waits for the watchdog, so to count its queries would hide races. A thread is taken
// for a watchdog if it is not the main thread, and has never launched, allocated or blocked.
//
// A watchdog does order one thing. PyTorch's holds the tensors of a collective that nobody waits for, as in
// DDP.join(), and lets them go once it has seen the kernel finish. So when memory is freed, the accesses that any
// thread has seen finish are forgotten.
#pragma once

#include "races.h"

namespace simgpu {

// Notes that the calling thread has seen these kernels finish.
void note_finished(const Clock& clock);

// Notes that the calling thread is no watchdog.
void note_working_thread();

// The kernels that every later launch is ordered after.
const Clock& finished_for_host();

// The kernels that any thread has seen finish, watchdogs included.
const Clock& finished_for_any_thread();

}  // namespace simgpu
