// Finds accesses to memory that nothing orders. README.md gives the rules.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace simgpu {

// A vector clock. For each stream, it counts the kernels that are certain to have finished by some moment.
class Clock {
 public:
  long at(int stream) const;
  void tick(int stream);
  void merge(const Clock& other);

 private:
  std::map<int, long> kernel_counts;
};

// Bytes that a kernel reads or writes. library.py has the same structure.
struct Span {
  const void* start;
  size_t bytes;
  bool is_written;
};

Span reads(const void* start, size_t bytes);
Span writes(const void* start, size_t bytes);

// For each range of memory, the last kernel that wrote it and those that have read it since.
class AccessHistory {
 public:
  // Adds a kernel, and logs a race if its `clock` lacks an earlier kernel with which it conflicts.
  void add(const std::string& name, int stream, const Clock& clock, const std::vector<Span>& spans);

  // Forgets the accesses to these bytes by the kernels that `finished` counts.
  void forget(const void* start, size_t bytes, const Clock& finished);

 private:
  struct Access {
    std::shared_ptr<const std::string> kernel;
    int stream;
    long time;  // This is the kernel's number on its stream.
    bool is_write;
  };
  struct Range {
    uintptr_t end;
    std::vector<Access> accesses;
  };

  void split_at(uintptr_t address);
  std::optional<Access> find_conflict(const Span& span, const Clock& clock) const;
  void add_write(uintptr_t start, uintptr_t end, const Access& access);
  void add_read(uintptr_t start, uintptr_t end, const Access& access);

  std::map<uintptr_t, Range> ranges;  // The key is a range's start. No two ranges overlap.
};

// The history of all kernels that are not in a graph.
AccessHistory& process_history();

// Every race that this process has found, expected or not.
const std::vector<std::string>& found_races();

// While races are expected, they are kept out of the log that fails the run.
void set_races_expected(bool are_expected);

}  // namespace simgpu
