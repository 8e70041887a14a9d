#include "nccl_mailbox.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <thread>

#include "host.h"

namespace simgpu {
namespace {

constexpr std::chrono::microseconds SHORTEST_PAUSE{50};
constexpr std::chrono::microseconds LONGEST_PAUSE{2000};

}  // namespace

Mailbox::Mailbox(std::string folder, int rank) : folder(std::move(folder)), rank(rank) {
  std::filesystem::create_directories(this->folder);
}

std::string Mailbox::send(Channel channel, int peer, const std::string& label, std::string_view data) {
  std::string path = next_path(channel, rank, peer, "sent");
  std::string draft = path + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file << label << '\n' << data;
  file.close();
  std::filesystem::rename(draft, path);
  return path;
}

std::string Mailbox::expect(Channel channel, int peer) {
  return next_path(channel, peer, rank, "expected");
}

std::optional<Message> Mailbox::take(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    return std::nullopt;
  }
  Message message;
  std::getline(file, message.label);
  message.data.resize(std::filesystem::file_size(path) - file.tellg());
  file.read(message.data.data(), message.data.size());
  std::filesystem::remove(path);
  return message;
}

// The two directions are counted apart, because a rank may send to itself.
std::string Mailbox::next_path(Channel channel, int sender, int receiver, const std::string& direction) {
  std::string route = "channel" + std::to_string(static_cast<int>(channel));
  route += "-from" + std::to_string(sender) + "-to" + std::to_string(receiver);
  std::lock_guard guard(mutex);
  long number = message_counts[direction + route]++;
  return folder + "/" + route + "-" + std::to_string(number);
}

void poll_until(const std::function<bool()>& is_over) {
  without_python_lock([&] {
    auto pause = SHORTEST_PAUSE;
    while (!is_over()) {
      std::this_thread::sleep_for(pause);
      pause = std::min(pause + SHORTEST_PAUSE, LONGEST_PAUSE);
    }
  });
}

}  // namespace simgpu
