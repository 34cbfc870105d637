# Lays out rdma-core's build in OUT: archives, headers and pkg-config files.

# One archive from several, with its members in sorted order. rdma-core's own order follows the
# file system's. Providers all have a verbs.c.o, so each member is named after its library too.
function(repack name)
  set(members "")
  foreach(library IN LISTS ARGN)
    set(folder "${BUILT}/repack/${library}")
    file(MAKE_DIRECTORY "${folder}")
    execute_process(COMMAND "${AR}" t "${BUILT}/lib/lib${library}.a"
      OUTPUT_VARIABLE listing OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    execute_process(COMMAND "${AR}" x "${BUILT}/lib/lib${library}.a"
      WORKING_DIRECTORY "${folder}" COMMAND_ERROR_IS_FATAL ANY)
    string(REPLACE "\n" ";" listing "${listing}")
    list(SORT listing)
    foreach(object IN LISTS listing)
      # This fails, as it should, if one archive has two members of one name.
      file(RENAME "${folder}/${object}" "${folder}/${library}-${object}")
      list(APPEND members "${folder}/${library}-${object}")
    endforeach()
  endforeach()
  execute_process(COMMAND "${AR}" qcsD "${OUT}/lib/lib${name}.a" ${members} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(describe name requires cflags)
  file(WRITE "${OUT}/lib/pkgconfig/lib${name}.pc" "\
prefix=\${pcfiledir}/../..

Name: lib${name}
Description: rdma-core's lib${name}, static
Version: ${VERSION}
Requires: ${requires}
Cflags: -I\${prefix}/include ${cflags}
Libs: -L\${prefix}/lib -l${name}
Libs.private: -lpthread
")
endfunction()

file(REMOVE_RECURSE "${OUT}" "${BUILT}/repack")
file(MAKE_DIRECTORY "${OUT}/lib")

file(GLOB providers RELATIVE "${SOURCE}/providers" "${SOURCE}/providers/*")
set(archives "")
foreach(provider IN LISTS providers)
  file(GLOB archive RELATIVE "${BUILT}/lib"
    "${BUILT}/lib/lib${provider}.a" "${BUILT}/lib/lib${provider}-rdmav*.a")
  if(NOT archive MATCHES "^lib(.*)\\.a$")
    message(FATAL_ERROR "The provider ${provider} was not built.")
  endif()
  list(APPEND archives "${CMAKE_MATCH_1}")
endforeach()

repack(ibverbs ibverbs ${archives})
repack(rdmacm rdmacm)
# Unless the providers are referenced, the linker drops them and no device is ever found. With
# this macro, verbs.h makes ibv_get_device_list reference them all.
describe(ibverbs "" -DRDMA_STATIC_PROVIDERS=all)
describe(rdmacm libibverbs "")

# The build's headers are links into the source.
file(GLOB headers RELATIVE "${BUILT}/include" "${BUILT}/include/infiniband/*.h" "${BUILT}/include/rdma/*.h")
foreach(header IN LISTS headers)
  configure_file("${BUILT}/include/${header}" "${OUT}/include/${header}" COPYONLY)
endforeach()
