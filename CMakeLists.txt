# cmake -S . -B build [-DPython3_EXECUTABLE=PYTHON] [-DOP_PROTO_DIR=HEADERS]
# cmake --build build --target build_es_all
#
# output/es      the typed functions of the built-in operators, generated from their declarations
# output/es_all  a package with a function for each REG_OP prototype under OP_PROTO_DIR, if there is one
cmake_minimum_required(VERSION 3.16)
project(ge_builder LANGUAGES NONE)

find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

set(OP_PROTO_DIR "" CACHE PATH "A folder of REG_OP headers; by default that of the installed CANN")
set(proto_dir "${OP_PROTO_DIR}")
if(proto_dir AND NOT EXISTS "${proto_dir}")
  message(FATAL_ERROR "OP_PROTO_DIR is ${proto_dir}, which does not exist")
endif()
if(NOT proto_dir AND NOT "$ENV{ASCEND_HOME_PATH}" STREQUAL "")
  set(proto_dir "$ENV{ASCEND_HOME_PATH}/opp/built-in/op_proto")
  file(GLOB_RECURSE headers "${proto_dir}/*.h")
  if(NOT headers)
    message(STATUS "${proto_dir} holds no headers; name their folder with -DOP_PROTO_DIR")
    set(proto_dir "")
  endif()
endif()

set(output "${CMAKE_BINARY_DIR}/output")
# `python -m` finds the package in the working directory first, so this checkout's declarations are the ones read.
add_custom_target(build_es_all ALL
  COMMAND "${Python3_EXECUTABLE}" -m ge_builder.codegen.builtin "${output}/es"
  WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}"
  COMMENT "Generating the typed ES functions"
  VERBATIM)
if(proto_dir)
  add_custom_command(TARGET build_es_all POST_BUILD
    COMMAND "${Python3_EXECUTABLE}" -m ge_builder gen "${proto_dir}" -o "${output}/es_all"
    WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}"
    VERBATIM)
endif()
