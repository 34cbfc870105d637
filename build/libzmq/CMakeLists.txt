cmake_minimum_required(VERSION 3.30)
project(ferrule_static_libzmq C)
include(ExternalProject)

set(zmq_source "$ENV{FERRULE_SOURCE_LIBZMQ}")
set(zmq_version "$ENV{FERRULE_SOURCE_LIBZMQ_VERSION}")
set(sodium_source "$ENV{FERRULE_SOURCE_LIBSODIUM}")
set(sodium_version "$ENV{FERRULE_SOURCE_LIBSODIUM_VERSION}")
if(NOT zmq_source)
  message(FATAL_ERROR "Build this with `ferrule-tools wheel`, which brings the verified sources.")
endif()
if(NOT zmq_version STREQUAL SKBUILD_PROJECT_VERSION)
  message(FATAL_ERROR "The pinned libzmq is ${zmq_version}: give pyproject.toml that version.")
endif()

set(sodium "${CMAKE_BINARY_DIR}/sodium")
set(zmq "${CMAKE_BINARY_DIR}/zmq")
set(flags "-O2 -ffunction-sections -fdata-sections")

# Both are configured as cross builds even on their own CPU, so that no check runs on this machine
# and lets its kernel decide what the archives hold.
ExternalProject_Add(sodium
  SOURCE_DIR "${sodium_source}"
  BUILD_IN_SOURCE ON
  CONFIGURE_COMMAND
    sh configure --host=${CMAKE_SYSTEM_PROCESSOR}-linux-gnu --build=${CMAKE_HOST_SYSTEM_PROCESSOR}-build-linux-gnu
    --prefix=${sodium} --with-pic --disable-shared --disable-dependency-tracking "CFLAGS=${flags}"
  BUILD_COMMAND make -j$ENV{FERRULE_JOBS} -C src
  INSTALL_COMMAND make -C src install
)

# In a cross build libzmq skips these checks, and silently loses close-on-exec and TCP keepalive.
# Every Linux with glibc 2.17 has them.
set(features EVENTFD_CLOEXEC O_CLOEXEC SOCK_CLOEXEC SO_BINDTODEVICE SO_KEEPALIVE SO_PRIORITY
  TCP_KEEPCNT TCP_KEEPIDLE TCP_KEEPINTVL PTHREAD_SETNAME_2 PTHREAD_SET_AFFINITY)
list(TRANSFORM features REPLACE "(.+)" "-DZMQ_HAVE_\\1=1")

ExternalProject_Add(zmq
  SOURCE_DIR "${zmq_source}"
  BINARY_DIR "${zmq}"
  CMAKE_ARGS
    -DCMAKE_BUILD_TYPE=Release
    "-DCMAKE_CXX_FLAGS_RELEASE=${flags} -DNDEBUG"
    -DCMAKE_POLICY_VERSION_MINIMUM=3.5
    -DCMAKE_SYSTEM_NAME=Linux
    -DCMAKE_SYSTEM_PROCESSOR=${CMAKE_SYSTEM_PROCESSOR}
    ${features}
    # Most of the time of its hundred small files goes on parsing the same headers.
    -DCMAKE_UNITY_BUILD=ON
    -DCMAKE_UNITY_BUILD_BATCH_SIZE=16
    -DBUILD_SHARED=OFF
    -DBUILD_TESTS=OFF
    -DENABLE_CPACK=OFF
    -DENABLE_DRAFTS=OFF
    -DWITH_DOCS=OFF
    -DWITH_LIBBSD=OFF
    -DWITH_LIBSODIUM_STATIC=ON
    -DSODIUM_INCLUDE_DIRS=${sodium}/include
    -DSODIUM_LIBRARIES=${sodium}/lib/libsodium.a
  BUILD_COMMAND "${CMAKE_COMMAND}" --build . --target libzmq-static
  # libzmq falls back to tweetnacl with only a warning.
  INSTALL_COMMAND grep -q "^#define ZMQ_USE_LIBSODIUM" platform.hpp
)
# Only its compiles need libsodium. The two are configured at once, since each takes one core.
ExternalProject_Add_StepDependencies(zmq build sodium)

function(describe name version requires libraries)
  file(WRITE "${CMAKE_BINARY_DIR}/lib${name}.pc" "\
prefix=\${pcfiledir}/../..

Name: lib${name}
Description: lib${name}, static
Version: ${version}
Requires: ${requires}
Cflags: -I\${prefix}/include
Libs: -L\${prefix}/lib -l${name} ${libraries}
Libs.private: -lpthread
")
  install(FILES "${CMAKE_BINARY_DIR}/lib${name}.pc" DESTINATION lib/pkgconfig)
endfunction()

describe(sodium ${sodium_version} "" "")
describe(zmq ${zmq_version} libsodium -lc++)
install(FILES "${zmq}/lib/libzmq.a" "${sodium}/lib/libsodium.a" DESTINATION lib)
install(FILES "${zmq_source}/include/zmq.h" "${zmq_source}/include/zmq_utils.h" DESTINATION include)
install(DIRECTORY "${sodium}/include/" DESTINATION include)
install(FILES "${zmq_source}/COPYING" "${zmq_source}/COPYING.LESSER"
  DESTINATION "${SKBUILD_METADATA_DIR}/licenses/libzmq")
install(FILES "${sodium_source}/LICENSE" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/libsodium")
