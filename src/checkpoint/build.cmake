# The checkpoint reader. With json-c's static archive, the library has no run-time dependency on it.
find_path(JSON_C_INCLUDE json-c/json.h REQUIRED)
find_library(JSON_C_LIBRARY NAMES libjson-c.a json-c REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/config/*.c src/quantization/*.c src/checkpoint/*.c)
target_sources(objects PRIVATE ${sources})
target_include_directories(dependencies SYSTEM INTERFACE $<BUILD_INTERFACE:${JSON_C_INCLUDE}>)
target_link_libraries(dependencies INTERFACE ${JSON_C_LIBRARY})
