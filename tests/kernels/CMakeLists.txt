kvferry_test(kernels_test SOURCES copy_test.cpp device_test.cpp USES kvferry_kernels)
