cmake_minimum_required(VERSION 3.26)
project(hardware_count C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(PkgConfig REQUIRED)
pkg_check_modules(VERBS REQUIRED IMPORTED_TARGET libibverbs)
find_library(CUDART cudart_static REQUIRED)

python_add_library(hardware_count MODULE hardware_count.c WITH_SOABI USE_SABI 3.10)
target_link_libraries(hardware_count PRIVATE PkgConfig::VERBS ${CUDART})
install(TARGETS hardware_count DESTINATION .)
