# The toolchain file of the preset "aarch64": Debian's cross-compiler, and the libraries that
# `scripts/setup aarch64` downloads.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_PREFIX_PATH ${checkout}/.deps/aarch64/usr ${checkout}/.deps/aarch64/libucx)
# Debian keeps OpenSSL's configuration apart from its other headers.
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES ${checkout}/.deps/aarch64/usr/include/aarch64-linux-gnu)
