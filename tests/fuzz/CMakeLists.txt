# A build with ASan and UBSan: of the tests, and of libFuzzer targets for the checkpoint reader.
# `tests/fuzz/run` and `scripts/test-sanitized` share it.
cmake_minimum_required(VERSION 3.24)
project(moekit_fuzz LANGUAGES C)

set(MOEKIT_CUDA OFF CACHE BOOL "")
set(CMAKE_BUILD_TYPE None)
string(APPEND CMAKE_C_FLAGS
  " -O1 -gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all")
add_subdirectory(../.. moekit EXCLUDE_FROM_ALL)

# Tracing the fuzzers' coverage would only slow the back ends down.
file(GLOB_RECURSE traced ${moekit_SOURCE_DIR}/src/*.c)
list(FILTER traced EXCLUDE REGEX /src/backends/)
set_property(SOURCE ${traced} TARGET_DIRECTORY objects
  APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)

foreach(name safetensors config layouts)
  add_executable(fuzz_${name} fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE support)
  target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()

# One target for the chosen tests, since make would build a list of them one after another.
add_custom_target(programs)
foreach(name ${PROGRAMS})
  add_dependencies(programs ${name})
endforeach()
