# Builds and runs initializers.c with each of these compilers that the machine has.
foreach(compiler gcc clang g++ clang++)
  find_program(${compiler}_path ${compiler})
  if(NOT ${compiler}_path)
    continue()
  elseif(compiler MATCHES "\\+")
    set(standards c++11 c++17)
    set(language c++)
  else()
    set(standards c11)
    set(language c)
  endif()
  foreach(standard ${standards})
    add_test(NAME initializers.${compiler}.${standard}
      COMMAND sh -c [["$@" -o "$0" && "$0"]] tests/initializers.${compiler}.${standard}
        ${${compiler}_path} -x ${language} -std=${standard} -Wall -Wextra -Wpedantic -Wshadow -Werror
        -I${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_LIST_DIR}/initializers.c)
  endforeach()
endforeach()
