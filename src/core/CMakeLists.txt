kvferry_layer(core
  SOURCES ledger.cpp mismatch.cpp plan.cpp pool.cpp ranges.cpp shard.cpp text.cpp
  USES third_party::fmt)
