# How the tests build llama.cpp's programs, for `cmake -C`. Nothing is downloaded.
set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
foreach(on BUILD_SHARED_LIBS GGML_RPC LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
    set(${on} ON CACHE BOOL "" FORCE)
endforeach()
foreach(off LLAMA_BUILD_APP LLAMA_BUILD_EXAMPLES LLAMA_BUILD_TESTS LLAMA_OPENSSL LLAMA_USE_PREBUILT_UI)
    set(${off} OFF CACHE BOOL "" FORCE)
endforeach()
