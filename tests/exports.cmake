# Fails unless LIBRARY exports exactly the functions that the headers in INCLUDE declare.
file(GLOB headers ${INCLUDE}/*.h)
foreach(header ${headers})
  file(STRINGS ${header} lines REGEX "^MOE_API ")
  string(REGEX MATCHALL "moe_[a-z0-9_]+\\(" names "${lines}")
  list(APPEND declared ${names})
endforeach()
list(TRANSFORM declared REPLACE "\\(" "")

execute_process(COMMAND ${NM} --dynamic --defined-only --format=posix ${LIBRARY}
  OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${table}")
list(TRANSFORM exported REPLACE " .*" "")

set(missing ${declared})
list(REMOVE_ITEM missing ${exported})
list(REMOVE_ITEM exported ${declared})
if(missing OR exported OR NOT declared)
  message(FATAL_ERROR "Declared and not exported: ${missing}\nExported and not declared: ${exported}")
endif()
