#include "coordinator/etcd.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <algorithm>
#include <csignal>

#include "base/require.h"
#include "base/text.h"
#include "coordinator/etcd_json.h"
#include "net/address.h"

namespace kvferry::coordinator {
namespace {

using etcd_json::base64;
using etcd_json::from_base64;
using etcd_json::number_of;
using etcd_json::value_at;

constexpr size_t kMaxAnswerBytes = 64 << 10;

core::Time now() { return core::Time::clock::now(); }

/// libcurl is loaded on first use, so that the program's other commands run without it.
void* find_in_curl(const char* name) {
  static void* const kLibrary = dlopen("libcurl.so.4", RTLD_LAZY);
  if (void* const call = kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr) return call;
  throw std::runtime_error(
      fmt::format("--etcd needs libcurl: {}; on Debian or Ubuntu, install libcurl4", dlerror()));
}

#define KVFERRY_CURL(call) reinterpret_cast<decltype(&::call)>(find_in_curl(#call))

template <typename Value>
void set(CURL* curl, CURLoption option, Value value) {
  if (KVFERRY_CURL(curl_easy_setopt)(curl, option, value) == CURLE_OK) return;
  throw std::runtime_error(fmt::format("libcurl refuses its option {}", int{option}));
}

size_t append(const char* bytes, size_t /*one*/, size_t count, std::string* answer) {
  return answer->append(bytes, count).size() <= kMaxAnswerBytes ? count : 0;
}

std::string check_url(std::string_view url, bool needs_tls) {
  KVFERRY_REQUIRE(url.find('@') == std::string_view::npos, "etcd's passwords are not supported");
  KVFERRY_REQUIRE(url.starts_with("https://") || (url.starts_with("http://") && !needs_tls),
                  "an etcd URL must begin with https://{}, unlike {}",
                  needs_tls ? " where a certificate is given" : " or http://", quote(url));
  if (url.ends_with('/')) url.remove_suffix(1);
  net::Address::parse(url.substr(url.find('/') + 2), "what follows // in an etcd URL");
  return std::string(url);
}

std::string naming(Etcd::LeaseId lease) {
  return fmt::format(R"({{"ID":"{}"}})", static_cast<int64_t>(lease));
}

}  // namespace

Etcd::Etcd(const EtcdCluster& cluster, core::Duration patience)
    : patience_(patience),
      error_(CURL_ERROR_SIZE),
      curl_(KVFERRY_CURL(curl_easy_init)(), KVFERRY_CURL(curl_easy_cleanup)) {
  for (const std::string& url : cluster.urls) {
    members_.push_back(check_url(url, !cluster.ca_file.empty() || !cluster.cert_file.empty()));
  }
  set(curl_.get(), CURLOPT_ERRORBUFFER, error_.data());
  set(curl_.get(), CURLOPT_WRITEFUNCTION, append);
  set(curl_.get(), CURLOPT_NOSIGNAL, 1L);
  std::signal(SIGPIPE, SIG_IGN);  // which that option leaves to the program
  // A proxy in the environment is for the way out of the fleet's network.
  set(curl_.get(), CURLOPT_PROXY, "");
  // HTTP/2 would go on using a connection on which a call has timed out.
  set(curl_.get(), CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  // CURLOPT_QUICK_EXIT, unknown before 7.87: a call that times out does not wait for its DNS query.
  KVFERRY_CURL(curl_easy_setopt)(curl_.get(), static_cast<CURLoption>(322), 1L);
  if (!cluster.ca_file.empty()) {
    set(curl_.get(), CURLOPT_CAINFO, cluster.ca_file.c_str());
    set(curl_.get(), CURLOPT_CAPATH, nullptr);  // or the system's authorities would count too
  }
  if (!cluster.cert_file.empty()) {
    set(curl_.get(), CURLOPT_SSLCERT, cluster.cert_file.c_str());
    set(curl_.get(), CURLOPT_SSLKEY, cluster.key_file.c_str());
    set(curl_.get(), CURLOPT_KEYPASSWD, "");  // or OpenSSL would ask the terminal for it
  }
}

std::string Etcd::post(const std::string& url, const std::string& body, core::Duration timeout) {
  std::string answer;
  set(curl_.get(), CURLOPT_URL, url.c_str());
  set(curl_.get(), CURLOPT_POSTFIELDS, body.c_str());
  // 0 would be no limit.
  set(curl_.get(), CURLOPT_TIMEOUT_MS, std::max(timeout / std::chrono::milliseconds(1), 1L));
  set(curl_.get(), CURLOPT_WRITEDATA, &answer);
  if (KVFERRY_CURL(curl_easy_perform)(curl_.get()) != CURLE_OK) throw EtcdError(error_.data());
  return answer;
}

std::string Etcd::call(const char* method, const std::string& body, core::Time deadline) {
  std::string troubles;
  for (size_t tried = 0; tried < members_.size() && now() < deadline; ++tried) {
    const std::string& member = members_[current_];
    try {
      const core::Duration timeout = std::min(deadline - now(), patience_);
      std::string answer = post(member + "/v3/" + method, body, timeout);
      value_at(answer, "");  // or it is no etcd
      return answer;
    } catch (const EtcdError& error) {
      troubles += fmt::format("{}{}: {}", tried > 0 ? "; " : "", member, error.what());
      current_ = (current_ + 1) % members_.size();
    }
  }
  throw EtcdError(troubles.empty() ? "no time was left to ask" : troubles);
}

Etcd::LeaseId Etcd::grant(std::chrono::seconds duration, core::Time deadline) {
  const std::string body = fmt::format(R"({{"TTL":"{}"}})", duration.count());
  const int64_t id = number_of(value_at(call("lease/grant", body, deadline), "/ID"));
  if (id == 0) throw EtcdError("it granted no lease");
  return LeaseId{id};
}

std::chrono::seconds Etcd::renew(LeaseId lease, core::Time deadline) {
  constexpr int64_t kMostSeconds = 1 << 20;  // keeps sums of times in range
  const int64_t seconds =
      number_of(value_at(call("lease/keepalive", naming(lease), deadline), "/TTL"));
  return std::chrono::seconds(std::clamp<int64_t>(seconds, 0, kMostSeconds));
}

void Etcd::revoke(LeaseId lease, core::Time deadline) {
  call("lease/revoke", naming(lease), deadline);
}

std::optional<Etcd::Holder> Etcd::holder_of(const std::string& key, core::Time deadline) {
  const std::string body = fmt::format(R"({{"key":"{}"}})", base64(key));
  const std::string answer = call("kv/range", body, deadline);
  const std::optional<std::string> id = value_at(answer, "/kvs/0/lease");
  if (!id) return std::nullopt;
  return Holder{LeaseId{number_of(id)}, number_of(value_at(answer, "/kvs/0/create_revision"))};
}

void Etcd::create(const std::string& key, const std::string& value, LeaseId lease,
                  core::Time deadline) {
  const std::string body =
      fmt::format(R"({{"compare":[{{"key":"{0}","target":"CREATE","create_revision":"0"}}],)"
                  R"("success":[{{"request_put":{{"key":"{0}","value":"{1}","lease":"{2}"}}}}]}})",
                  base64(key), base64(value), static_cast<int64_t>(lease));
  call("kv/txn", body, deadline);
}

std::string Etcd::get(const std::string& key, core::Time deadline) {
  const std::string body = fmt::format(R"({{"key":"{}"}})", base64(key));
  return from_base64(value_at(call("kv/range", body, deadline), "/kvs/0/value").value_or(""));
}

void Etcd::put(const std::string& key, const std::string& value, core::Time deadline) {
  call("kv/put", fmt::format(R"({{"key":"{}","value":"{}"}})", base64(key), base64(value)),
       deadline);
}

std::string Etcd::own_host() const {
  const char* host = nullptr;
  const CURLcode result = KVFERRY_CURL(curl_easy_getinfo)(curl_.get(), CURLINFO_LOCAL_IP, &host);
  if (result != CURLE_OK || host == nullptr)
    throw EtcdError("libcurl does not know its own address");
  return host;
}

}  // namespace kvferry::coordinator
