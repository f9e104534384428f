# The toolchain file of scripts/wheel: programs that need no more of the system than manylinux_2_28
# promises, which is glibc 2.28 and the libstdc++ of GCC 7.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)
set(manylinux ${checkout}/.deps/manylinux)

set(CMAKE_CXX_COMPILER ${manylinux}/tools/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CXX_FLAGS_INIT -ffile-prefix-map=${checkout}/=)
set(CMAKE_CUDA_FLAGS_INIT -Xcompiler=${CMAKE_CXX_FLAGS_INIT})

# Ampere and Ada, Hopper, and both families of Blackwell. The driver compiles the last one's PTX for
# anything newer.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100-real 120)

# Exceptions cross into nanobind's back end, so both must use the system's libstdc++. Only what the
# old one lacks is taken from the compiler's archive.
set(CMAKE_CXX_STANDARD_LIBRARIES "${manylinux}/runtime/lib/libstdc++.so -l:libstdc++.a")
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,--exclude-libs,ALL)

set(OPENSSL_ROOT_DIR ${manylinux}/openssl)
set(OPENSSL_USE_STATIC_LIBS ON)
