# Tests that need a communication library, or pose as one.
foreach(name test_nccl test_nccl_calls)
  add_executable(${name} ${CMAKE_CURRENT_LIST_DIR}/${name}.c)
  target_link_libraries(${name} PRIVATE support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
set_tests_properties(test_nccl PROPERTIES LABELS gpu RESOURCE_LOCK gpu SKIP_RETURN_CODE 77)
set_target_properties(test_nccl_calls PROPERTIES ENABLE_EXPORTS ON)
