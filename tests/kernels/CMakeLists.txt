kvferry_test(kernels_test SOURCES copy_test.cpp device_test.cpp USES kvferry_kernels)
kvferry_test(codec_test SOURCES codec_test.cpp USES kvferry_kernels)
