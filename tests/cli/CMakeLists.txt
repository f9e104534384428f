# The tests of the program itself are in Python: pytest tests/cli.
kvferry_test(bench_pool_test SOURCES pool_test.cpp USES kvferry_pattern)
kvferry_test(doctor_test SOURCES doctor_test.cpp USES kvferry_doctor)
