#include "coordinator/etcd.h"

#include <asio/connect.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/read.hpp>
#include <asio/write.hpp>
#include <nlohmann/json.hpp>
#include <openssl/evp.h>

#include <charconv>
#include <memory>

#include "base/require.h"
#include "base/text.h"

namespace kvferry::coordinator {
namespace {

using asio::ip::tcp;
using nlohmann::json;

constexpr size_t kMaxAnswerBytes = 64 << 10;
constexpr size_t kMaxQuotedBytes = 200;

core::Time now() { return core::Time::clock::now(); }

net::Address parse_url(std::string_view url) {
  constexpr std::string_view kScheme = "http://";
  KVFERRY_REQUIRE(url.starts_with(kScheme) && url.find('@') == std::string_view::npos,
                  "each etcd URL must be http://host:port; TLS and passwords are not supported");
  url.remove_prefix(kScheme.size());
  if (url.ends_with('/')) url.remove_suffix(1);
  return net::Address::parse(url, "what follows http:// in an etcd URL");
}

std::string base64(const std::string& text) {
  std::string coded((text.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(coded.data()),
                  reinterpret_cast<const unsigned char*>(text.data()),
                  static_cast<int>(text.size()));
  return coded;
}

/// One request on a connection of its own. It outlives a caller who gives up on it.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(asio::io_context& context, std::string request)
      : resolver_(context), socket_(context), request_(std::move(request)) {}

  std::string run(net::EventLoop& loop, const net::Address& to, core::Time deadline) {
    resolver_.async_resolve(to.host, std::to_string(to.port), tcp::resolver::numeric_service,
                            [self = shared_from_this()](std::error_code error,
                                                        const tcp::resolver::results_type& found) {
                              if (self->goes_on(error)) self->connect(found);
                            });
    while (!end_ && now() < deadline) loop.wait_until(deadline);
    if (end_ == asio::error::eof) return std::move(answer_);

    const std::string reason = end_ ? end_->message() : "no answer in time";
    end_ = asio::error::operation_aborted;
    std::error_code ignored;  // the descriptor is gone either way
    socket_.close(ignored);
    throw EtcdError(reason);
  }

 private:
  bool goes_on(std::error_code error) {
    if (error && !end_) end_ = error;
    return !end_;
  }

  void connect(const tcp::resolver::results_type& found) {
    asio::async_connect(socket_, found,
                        [self = shared_from_this()](std::error_code error, const tcp::endpoint&) {
                          if (self->goes_on(error)) self->write();
                        });
  }

  void write() {
    asio::async_write(socket_, asio::buffer(request_),
                      [self = shared_from_this()](std::error_code error, size_t) {
                        if (self->goes_on(error)) self->read();
                      });
  }

  void read() {
    asio::async_read(socket_, asio::dynamic_buffer(answer_, kMaxAnswerBytes),
                     [self = shared_from_this()](std::error_code error, size_t) {
                       self->goes_on(error ? error : asio::error::message_size);
                     });
  }

  tcp::resolver resolver_;
  tcp::socket socket_;
  std::string request_;
  std::string answer_;
  std::optional<std::error_code> end_;
};

/// Every answer of etcd's has a header, and that of a streaming call is wrapped in "result".
json parse_answer(std::string_view answer) {
  const size_t blank = answer.find("\r\n\r\n");
  const std::string_view body = blank == std::string_view::npos ? answer : answer.substr(blank + 4);
  json parsed = json::parse(body, nullptr, false);
  if (parsed.contains("result")) parsed = json(std::move(parsed["result"]));
  if (!parsed.contains("header")) {
    throw EtcdError("it answered " + quote(body.substr(0, kMaxQuotedBytes)));
  }
  return parsed;
}

/// The gateway writes 64-bit numbers as strings, and leaves out those that are 0.
std::optional<int64_t> number_at(const json& answer, const std::string& pointer) {
  const json::json_pointer place(pointer);
  if (pointer.empty() || !answer.contains(place.parent_pointer())) return std::nullopt;
  if (!answer.contains(place)) return 0;
  const auto* const text = answer.at(place).get_ptr<const std::string*>();
  int64_t number = 0;
  if (text == nullptr ||
      std::from_chars(text->data(), text->data() + text->size(), number).ec != std::errc()) {
    throw EtcdError("its answer has no number at " + pointer);
  }
  return number;
}

std::string naming(Etcd::LeaseId lease) {
  return fmt::format(R"({{"ID":"{}"}})", static_cast<int64_t>(lease));
}

}  // namespace

Etcd::Etcd(const std::vector<std::string>& urls, core::Duration patience) : patience_(patience) {
  for (const std::string& url : urls) members_.push_back(parse_url(url));
}

std::optional<int64_t> Etcd::call(const char* method, const std::string& body, const char* pointer,
                                  core::Time deadline) {
  std::string troubles;
  for (size_t tried = 0; tried < members_.size() && now() < deadline; ++tried) {
    const net::Address& member = members_[current_];
    // The answer to HTTP/1.0 is never chunked, and ends where the connection does.
    std::string request = fmt::format(
        "POST /v3/{} HTTP/1.0\r\nHost: {}\r\nContent-Type: application/json\r\n"
        "Content-Length: {}\r\n\r\n{}",
        method, member.to_string(), body.size(), body);
    try {
      const auto exchange = std::make_shared<Exchange>(loop_.context(), std::move(request));
      const core::Time limit = std::min(deadline, now() + patience_);
      return number_at(parse_answer(exchange->run(loop_, member, limit)), pointer);
    } catch (const EtcdError& error) {
      troubles += fmt::format("{}{}: {}", tried > 0 ? "; " : "", member.to_string(), error.what());
      current_ = (current_ + 1) % members_.size();
    }
  }
  throw EtcdError(troubles.empty() ? "no time was left to ask" : troubles);
}

Etcd::LeaseId Etcd::grant(std::chrono::seconds duration, core::Time deadline) {
  const std::string body = fmt::format(R"({{"TTL":"{}"}})", duration.count());
  const int64_t id = call("lease/grant", body, "/ID", deadline).value_or(0);
  if (id == 0) throw EtcdError("it granted no lease");
  return LeaseId{id};
}

std::chrono::seconds Etcd::renew(LeaseId lease, core::Time deadline) {
  constexpr int64_t kMostSeconds = 1 << 20;  // keeps sums of times in range
  const int64_t seconds = call("lease/keepalive", naming(lease), "/TTL", deadline).value_or(0);
  return std::chrono::seconds(std::clamp<int64_t>(seconds, 0, kMostSeconds));
}

void Etcd::revoke(LeaseId lease, core::Time deadline) {
  call("lease/revoke", naming(lease), "", deadline);
}

std::optional<Etcd::LeaseId> Etcd::lease_of(const std::string& key, core::Time deadline) {
  const std::string body = fmt::format(R"({{"key":"{}"}})", base64(key));
  const std::optional<int64_t> id = call("kv/range", body, "/kvs/0/lease", deadline);
  return id ? std::optional(LeaseId{*id}) : std::nullopt;
}

void Etcd::create(const std::string& key, const std::string& value, LeaseId lease,
                  core::Time deadline) {
  const std::string body =
      fmt::format(R"({{"compare":[{{"key":"{0}","target":"CREATE","create_revision":"0"}}],)"
                  R"("success":[{{"request_put":{{"key":"{0}","value":"{1}","lease":"{2}"}}}}]}})",
                  base64(key), base64(value), static_cast<int64_t>(lease));
  call("kv/txn", body, "", deadline);
}

}  // namespace kvferry::coordinator
