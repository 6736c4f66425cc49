# libFuzzer targets for the checkpoint reader. `tests/fuzz/run` builds and runs them.
cmake_minimum_required(VERSION 3.24)
project(moekit_fuzz LANGUAGES C)

set(MOEKIT_CUDA OFF CACHE BOOL "")
set(CMAKE_BUILD_TYPE Debug)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-O1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_subdirectory(../.. moekit EXCLUDE_FROM_ALL)

# No fuzzer runs the SIMD kernels, and instrumented they take many minutes to compile.
file(GLOB kernels ${moekit_SOURCE_DIR}/src/backends/cpu/simd/*.c)
set_property(SOURCE ${kernels} TARGET_DIRECTORY objects
  APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all -g0)

foreach(name safetensors config layouts)
  add_executable(fuzz_${name} fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE support)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer,address,undefined)
endforeach()
