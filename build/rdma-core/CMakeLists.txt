cmake_minimum_required(VERSION 3.30)
project(ferrule_static_rdma_core C)
include(ExternalProject)

set(source "$ENV{FERRULE_SOURCE_RDMA_CORE}")
set(version "$ENV{FERRULE_SOURCE_RDMA_CORE_VERSION}")
if(NOT source)
  message(FATAL_ERROR "Build this with `ferrule-tools wheel`, which brings the verified source.")
endif()
if(NOT version STREQUAL SKBUILD_PROJECT_VERSION)
  message(FATAL_ERROR "The pinned rdma-core is ${version}: give pyproject.toml that version.")
endif()

# The one change to rdma-core: a device that is found through sysfs learns its driver's id. The
# toolchain unpacks the source afresh for each build.
file(COPY driver_id.c DESTINATION "${source}/libibverbs")
file(READ "${source}/libibverbs/init.c" text)
if(NOT text MATCHES "kernel_driver_id")
  set(function "static int setup_sysfs_dev(")
  set(listed "list_add(tmp_sysfs_dev_list, &sysfs_dev->entry);")
  foreach(anchor function listed)
    string(FIND "${text}" "${${anchor}}" found)
    if(found EQUAL -1)
      message(FATAL_ERROR "libibverbs/init.c has no `${${anchor}}`: move the call of driver_id.c.")
    endif()
  endforeach()
  string(REPLACE "${function}" "#include \"driver_id.c\"\n${function}" text "${text}")
  string(REPLACE "${listed}"
    "sysfs_dev->driver_id = kernel_driver_id(sysfs_dev->ibdev_name); ${listed}" text "${text}")
  file(WRITE "${source}/libibverbs/init.c" "${text}")
endif()

set(built "${CMAKE_BINARY_DIR}/rdma-core")
ExternalProject_Add(rdma-core
  SOURCE_DIR "${source}"
  BINARY_DIR "${built}"
  CMAKE_ARGS
    -DCMAKE_BUILD_TYPE=Release
    -DCMAKE_C_FLAGS=-ffunction-sections\ -fdata-sections\ -ffile-prefix-map=${built}=rdma-core
    -DCMAKE_INSTALL_PREFIX=/usr
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON
    -DENABLE_STATIC=1
    # No libnl. Devices are still found, through sysfs; ibv_create_ah loses its MAC lookup in user
    # space, which reliable connections do not use.
    -DENABLE_RESOLVE_NEIGH=0
    -DENABLE_VALGRIND=0
    -DNO_MAN_PAGES=1
    -DNO_PYVERBS=1
    -DCMAKE_DISABLE_FIND_PACKAGE_Systemd=ON
    -DCMAKE_DISABLE_FIND_PACKAGE_UDev=ON
  BUILD_COMMAND "${CMAKE_COMMAND}" --build . --target make_static
  INSTALL_COMMAND
    "${CMAKE_COMMAND}" -DAR=${CMAKE_AR} -DSOURCE=${source} -DBUILT=${built} -DVERSION=${version}
    -DOUT=${CMAKE_BINARY_DIR}/out -P "${CMAKE_SOURCE_DIR}/collect.cmake"
)

install(DIRECTORY "${CMAKE_BINARY_DIR}/out/" DESTINATION .)
set(licenses "${SKBUILD_METADATA_DIR}/licenses")
foreach(file COPYING.md COPYING.BSD_MIT COPYING.BSD_FB ccan/LICENSE.MIT ccan/LICENSE.CCO
             providers/ipathverbs/COPYING)
  cmake_path(GET file PARENT_PATH folder)
  install(FILES "${source}/${file}" DESTINATION "${licenses}/${folder}")
endforeach()
# hfi1verbs has its terms only at the top of each file.
file(READ "${source}/providers/hfi1verbs/hfiverbs.c" text)
string(FIND "${text}" "*/" end)
string(SUBSTRING "${text}" 2 ${end} text)
file(WRITE "${CMAKE_BINARY_DIR}/COPYING" "${text}")
install(FILES "${CMAKE_BINARY_DIR}/COPYING" DESTINATION "${licenses}/providers/hfi1verbs")
