#pragma once

#include <list>
#include <optional>
#include <string>

#include "engine/harness.h"
#include "support/cases.h"

// Some ranks of one side of a drawn case. They start when they are made; `check` waits for their
// ends and compares their pools with the oracle.

namespace kvferry::test {

class PrefillRanks {
 public:
  /// Fills and pushes the request piece by piece, or sends it whole where the case has one push.
  PrefillRanks(const Case& drawn, const std::vector<Rank>& ranks, const std::string& request,
               Options options);
  void check() const;

 private:
  struct Member {
    TestPool pool;
    std::optional<Outgoing> outgoing = {};
  };

  std::list<Member> members_;
};

class DecodeRanks {
 public:
  DecodeRanks(const Case& drawn, const std::vector<Rank>& ranks, const std::string& request,
              Options options);
  /// Bytes that moved did so by a path that starts with `path`.
  void check(const std::string& path) const;

 private:
  struct Member {
    TestPool pool;
    int64_t wanted_bytes = 0;
    std::optional<Incoming> incoming = {};
  };

  std::list<Member> members_;
};

}  // namespace kvferry::test
