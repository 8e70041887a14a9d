#include "races.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace simgpu {
namespace {

auto& races = *new std::vector<std::string>;
bool races_are_expected = false;

std::string name_of_process() {
  for (const char* variable : {"HOROVOD_RANK", "RANK"}) {
    if (const char* rank = std::getenv(variable)) {
      return std::string("rank ") + rank;
    }
  }
  return "process " + std::to_string(getpid());
}

void log_race(const std::string& race) {
  races.push_back(race);
  if (!races_are_expected) {
    // One write for each line keeps the lines of different processes apart.
    std::ofstream log(std::string(std::getenv("SIMGPU_FOLDER")) + "/races", std::ios::app);
    log << name_of_process() + ": " + race + "\n";
  }
}

uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

}  // namespace

long Clock::at(int stream) const {
  auto found = kernel_counts.find(stream);
  return found == kernel_counts.end() ? 0 : found->second;
}

void Clock::tick(int stream) {
  kernel_counts[stream]++;
}

void Clock::merge(const Clock& other) {
  for (auto [stream, count] : other.kernel_counts) {
    kernel_counts[stream] = std::max(kernel_counts[stream], count);
  }
}

Span reads(const void* start, size_t bytes) {
  return {start, bytes, false};
}

Span writes(const void* start, size_t bytes) {
  return {start, bytes, true};
}

void AccessHistory::add(const std::string& name, int stream, const Clock& clock, const std::vector<Span>& spans) {
  auto kernel = std::make_shared<const std::string>(name);
  bool has_raced = false;
  for (const Span& span : spans) {
    if (span.bytes == 0) {
      continue;
    }
    uintptr_t start = address_of(span.start);
    uintptr_t end = start + span.bytes;
    split_at(start);
    split_at(end);
    std::optional<Access> earlier = find_conflict(span, clock);
    if (earlier && !has_raced) {
      has_raced = true;
      std::ostringstream race;
      race << name << (span.is_written ? " writes " : " reads ") << span.bytes << " bytes on stream " << stream;
      race << " without waiting for " << *earlier->kernel << ", which " << (earlier->is_write ? "writes" : "reads");
      race << " them on stream " << earlier->stream;
      log_race(race.str());
    }
    Access access{kernel, stream, clock.at(stream), span.is_written};
    if (span.is_written) {
      add_write(start, end, access);
    } else {
      add_read(start, end, access);
    }
  }
}

void AccessHistory::forget(const void* start, size_t bytes, const Clock& finished) {
  uintptr_t end = address_of(start) + bytes;
  split_at(address_of(start));
  split_at(end);
  auto range = ranges.lower_bound(address_of(start));
  while (range != ranges.end() && range->first < end) {
    std::vector<Access>& accesses = range->second.accesses;
    std::erase_if(accesses, [&](const Access& access) { return access.time <= finished.at(access.stream); });
    range = accesses.empty() ? ranges.erase(range) : std::next(range);
  }
}

// Afterwards no range has `address` in its middle.
void AccessHistory::split_at(uintptr_t address) {
  auto next = ranges.lower_bound(address);
  if (next == ranges.begin()) {
    return;
  }
  Range& previous = std::prev(next)->second;
  if (previous.end > address) {
    ranges.emplace(address, previous);
    previous.end = address;
  }
}

std::optional<AccessHistory::Access> AccessHistory::find_conflict(const Span& span, const Clock& clock) const {
  auto last = ranges.lower_bound(address_of(span.start) + span.bytes);
  for (auto range = ranges.lower_bound(address_of(span.start)); range != last; ++range) {
    for (const Access& earlier : range->second.accesses) {
      bool is_ordered = earlier.time <= clock.at(earlier.stream);
      if (!is_ordered && (earlier.is_write || span.is_written)) {
        return earlier;
      }
    }
  }
  return std::nullopt;
}

// Whatever is ordered after this write is also ordered after the accesses that it replaces.
void AccessHistory::add_write(uintptr_t start, uintptr_t end, const Access& access) {
  ranges.erase(ranges.lower_bound(start), ranges.lower_bound(end));
  ranges.emplace(start, Range{end, {access}});
}

void AccessHistory::add_read(uintptr_t start, uintptr_t end, const Access& access) {
  while (start < end) {
    auto range = ranges.lower_bound(start);
    if (range == ranges.end() || range->first > start) {
      uintptr_t end_of_gap = range == ranges.end() ? end : std::min(end, range->first);
      range = ranges.emplace(start, Range{end_of_gap, {}}).first;
    }
    std::vector<Access>& accesses = range->second.accesses;
    std::erase_if(accesses, [&](const Access& earlier) { return !earlier.is_write && earlier.stream == access.stream; });
    accesses.push_back(access);
    start = range->second.end;
  }
}

AccessHistory& process_history() {
  static auto& history = *new AccessHistory;
  return history;
}

const std::vector<std::string>& found_races() {
  return races;
}

void set_races_expected(bool are_expected) {
  races_are_expected = are_expected;
}

}  // namespace simgpu
