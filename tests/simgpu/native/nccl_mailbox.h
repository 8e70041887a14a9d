// Carries messages between the ranks of one communicator, as files in a folder. Nothing here needs the library's lock.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace simgpu {

// Between two ranks, the messages of one channel are matched in order.
enum class Channel { setup, collective, point_to_point };

struct Message {
  std::string label;  // This says which call sent it, so that the receiver can tell a mismatch.
  std::string data;
};

class Mailbox {
 public:
  Mailbox(std::string folder, int rank);

  // Leaves a message for a peer, and returns its path. The file is there until the peer has taken it.
  std::string send(Channel channel, int peer, const std::string& label, std::string_view data);

  // Returns the path at which the next message from a peer will appear.
  std::string expect(Channel channel, int peer);

  // Reads and removes a message, if it has arrived.
  static std::optional<Message> take(const std::string& path);

  const std::string folder;

 private:
  std::string next_path(Channel channel, int sender, int receiver, const std::string& direction);

  const int rank;
  std::mutex mutex;
  std::map<std::string, long> message_counts;
};

// Asks `is_over` until it returns true, with ever longer pauses. The caller must not hold the library's lock.
void poll_until(const std::function<bool()>& is_over);

}  // namespace simgpu
