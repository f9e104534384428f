kvferry_layer(coordinator SOURCES client.cpp metrics.cpp query.cpp server.cpp USES kvferry_metrics)

# Only the `kvferry` program stands for election. Its few calls a second need no optimising, and
# its headers are slow to compile.
kvferry_layer(election
  SOURCES election.cpp etcd.cpp etcd_json.cpp
  USES kvferry_coordinator
  PRIVATE third_party::curl third_party::json OpenSSL::Crypto)
target_compile_options(kvferry_election PRIVATE -O0)
