#include "net/framing.h"

#include <fmt/core.h>

#include <cstring>
#include <utility>

#include "core/protocol/wire.h"

namespace kvferry::net {
namespace {

/// Messages past this much wait as they are, sharing their payloads, until the socket has room.
constexpr size_t kBatchBytes = size_t{256} << 10;
/// More than this waiting for a peer that speaks but does not read ends the link.
constexpr size_t kMaxBacklog = 16 * kMaxPendingTransfers;

/// A TLS handshake or alert record. A frame never starts so, since its length is a multiple of 4.
bool looks_like_tls(std::span<const uint8_t> first) { return first[0] == 0x15 || first[0] == 0x16; }

constexpr const char* kOneSidedToken =
    "only one end has a token; give every node and the coordinator the same one";
constexpr const char* kTokenWithdrawn =
    "the two ends no longer have a token in common; add a new one to every token file before "
    "removing the old one from any";

}  // namespace

Framing::Framing(const Key& key, Tls::Side side) : keyring_(key.tls), side_(side) {}

void Framing::secure(std::shared_ptr<Tls> tls, std::vector<uint8_t> plain) {
  tls_ = std::move(tls);
  watch_.emplace(keyring_, tls_, side_);
  received_ = std::move(plain);
}

void Framing::put(const core::Message& message) {
  if (const std::optional<core::Proof> proof = watch_ ? watch_->take_proof() : std::nullopt)
    put(*proof);
  if (backlog_.empty() && unsent_.size() < kBatchBytes) return core::append_frame(message, unsent_);
  backlog_.push_back(message);
}

void Framing::drain(std::vector<uint8_t>& out) {
  for (; !backlog_.empty() && unsent_.size() < kBatchBytes; backlog_.pop_front()) {
    core::append_frame(backlog_.front(), unsent_);
  }
  if (tls_) return tls_->send(unsent_, out);
  if (keyring_) return;
  out.insert(out.end(), unsent_.begin(), unsent_.end());
  unsent_.clear();
}

void Framing::check_greeting(std::span<const uint8_t> received) {
  if (received.empty() || std::exchange(greeted_, true)) return;
  if (looks_like_tls(received) == (keyring_ != nullptr)) return;
  keyring_.reset();
  backlog_.clear();
  unsent_.clear();  // nothing that was meant for TLS may leave without it
  if (side_ == Tls::Side::kServer) put(core::Refusal{{ErrorCode::kRefused, kOneSidedToken}});
  throw TransferError(ErrorCode::kRefused, kOneSidedToken);
}

void Framing::feed(std::span<const uint8_t> received) {
  if (received.empty()) return;
  if (backlog_.size() > kMaxBacklog) {
    throw TransferError(ErrorCode::kProtocol, "it does not read what it is sent");
  }
  received_.erase(received_.begin(), received_.begin() + static_cast<ptrdiff_t>(consumed_));
  consumed_ = 0;
  if (!tls_) {
    received_.insert(received_.end(), received.begin(), received.end());
    return;
  }
  try {
    tls_->receive(received, received_);
  } catch (const TlsError& error) {
    throw TransferError(ErrorCode::kProtocol, fmt::format("TLS has failed: {}", error.what()));
  }
}

std::optional<core::Message> Framing::next(size_t max_message_bytes) {
  while (true) {
    std::optional<core::Message> message = decode_next(max_message_bytes);
    if (!message || !watch_) return message;
    if (auto* const proof = std::get_if<core::Proof>(&*message)) {
      watch_->on_proof(std::move(*proof));
    } else if (watch_->admits()) {
      return message;
    } else {
      put(core::Refusal{{ErrorCode::kRefused, kTokenWithdrawn}});
      throw TransferError(ErrorCode::kRefused, kTokenWithdrawn);
    }
  }
}

std::optional<core::Message> Framing::decode_next(size_t max_message_bytes) {
  const std::span<const uint8_t> rest = std::span(received_).subspan(consumed_);
  if (rest.size() < core::kFrameHeaderBytes) return std::nullopt;
  const size_t bytes = core::frame_bytes(rest.first<core::kFrameHeaderBytes>());
  if (bytes > max_message_bytes) {
    throw TransferError(
        ErrorCode::kProtocol,
        fmt::format("it announced a message of {} bytes, and the limit is {}; is it "
                    "kvferry?",
                    bytes, max_message_bytes));
  }
  if (rest.size() < bytes) return std::nullopt;

  consumed_ += bytes;
  try {
    std::vector<uint64_t> aligned(bytes / sizeof(uint64_t) + 1);
    std::memcpy(aligned.data(), rest.data(), bytes);
    return core::decode_frame({reinterpret_cast<const uint8_t*>(aligned.data()), bytes});
  } catch (const std::bad_alloc&) {
    throw TransferError(ErrorCode::kTransport, "there is no memory left for its messages");
  } catch (const std::invalid_argument& error) {
    throw TransferError(ErrorCode::kProtocol,
                        fmt::format("it sent a bad message: {}", error.what()));
  }
}

}  // namespace kvferry::net
