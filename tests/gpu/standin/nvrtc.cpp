// NVRTC, played by g++. A "CUBIN" is a shared object that checks each of its loads and stores.
// This is a library of its own, so that cached kernels outlive changes to the rest of the stand-in.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <regex>
#include <set>
#include <sstream>
#include <string>

#include "kernel.h"
#include "standin.h"

namespace standin {
namespace {

namespace fs = std::filesystem;

enum { INVALID_OPTION = 5, COMPILATION = 6, INTERNAL_ERROR = 11 };

// Those of NVRTC 13.0.
constexpr int ARCHITECTURES[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

struct Program {
    std::string source, log, image;
};

// Scripts, to which $1 is a scratch folder and $2 the folder of this library and its headers.
const char* const EXPAND = R"(cd "$1" && g++ -E -P kernels.cpp -o expanded.cpp 2>log)";
const char* const COMPILE = R"(cd "$1" && g++ -std=c++17 -O1 -pipe -shared -fPIC -fvisibility=hidden \
    -fno-exceptions -fno-threadsafe-statics -fno-math-errno -ffp-contract=off -fno-strict-aliasing \
    -fsanitize=kernel-address,alignment \
    --param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 --param asan-globals=0 \
    -D__global__= -include "$2/prelude.h" expanded.cpp -o kernels.so -nodefaultlibs -lm -lc -lgcc 2>log)";

std::string read(const fs::path& path) {
    std::ostringstream text;
    text << std::ifstream(path, std::ios::binary).rdbuf();
    return text.str();
}

bool run(const char* script, const fs::path& scratch) {
    Dl_info self;
    dladdr(&EXPAND, &self);
    fs::path headers = fs::absolute(self.dli_fname).parent_path();
    const char* arguments[] = {"sh", "-c", script, "sh", scratch.c_str(), headers.c_str(), nullptr};
    pid_t child;
    int status;
    return !posix_spawnp(&child, "sh", nullptr, nullptr, const_cast<char**>(arguments), environ) &&
           TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

// Exports each kernel with its launch bounds, and points `extern __shared__` arrays at the block's memory.
std::string adapt(const std::string& expanded) {
    static const std::regex dynamic(R"(extern __shared__ [^;]* (\w+)\[\];)");
    static const std::regex kernel(R"(__global__\s+void\s+(?:__launch_bounds__\(([^()]*)\)\s*)?(\w+))");
    std::string text = std::regex_replace(expanded, dynamic, "static auto& $1 = standin_here.shared;");
    for (std::sregex_iterator found(expanded.begin(), expanded.end(), kernel), end; found != end; ++found) {
        text += found->format((*found)[1].matched ? "STANDIN_KERNEL($2, $1)\n" : "STANDIN_KERNEL($2)\n");
    }
    return text;
}

bool compile(Program& program, const fs::path& scratch) {
    std::ofstream(scratch / "kernels.cpp") << program.source;
    if (!run(EXPAND, scratch)) return false;
    std::string adapted = adapt(read(scratch / "expanded.cpp"));
    std::ofstream(scratch / "expanded.cpp") << adapted;
    if (!run(COMPILE, scratch)) return false;
    std::string object = read(scratch / "kernels.so");
    Image header{Image::MAGIC, object.size()};
    program.image = std::string(reinterpret_cast<char*>(&header), sizeof header) + object;
    return true;
}

}  // namespace

API int nvrtcVersion(int* major, int* minor) {
    *major = 13, *minor = 0;
    return 0;
}

API int nvrtcGetNumSupportedArchs(int* count) {
    *count = std::size(ARCHITECTURES);
    return 0;
}

API int nvrtcGetSupportedArchs(int* architectures) {
    std::ranges::copy(ARCHITECTURES, architectures);
    return 0;
}

API int nvrtcCreateProgram(Program** program, const char* source, const char*, int, void*, void*) {
    *program = new Program{source, "", ""};
    return 0;
}

API int nvrtcDestroyProgram(Program** program) {
    delete *program;
    return 0;
}

API int nvrtcCompileProgram(Program* program, int count, const char** options) {
    // Only a real architecture gives a CUBIN, and only unfused arithmetic rounds as it does here.
    std::set<std::string> given(options, options + count);
    const std::string target = "--gpu-architecture=sm_" + std::to_string(standin::architecture());
    if (!given.contains(target) || !given.contains("--fmad=false")) return INVALID_OPTION;
    if (!std::ranges::count(ARCHITECTURES, standin::architecture())) return INVALID_OPTION;
    std::string scratch = fs::temp_directory_path() / "stand-in-XXXXXX";
    if (!mkdtemp(scratch.data())) return INTERNAL_ERROR;
    bool compiled = compile(*program, scratch);
    program->log = read(fs::path(scratch) / "log");
    fs::remove_all(scratch);
    return compiled ? 0 : COMPILATION;
}

API int nvrtcGetProgramLogSize(Program* program, size_t* bytes) {
    *bytes = program->log.size() + 1;
    return 0;
}

API int nvrtcGetProgramLog(Program* program, char* log) {
    strcpy(log, program->log.c_str());
    return 0;
}

API int nvrtcGetCUBINSize(Program* program, size_t* bytes) {
    *bytes = program->image.size();
    return 0;
}

API int nvrtcGetCUBIN(Program* program, char* image) {
    program->image.copy(image, program->image.size());
    return 0;
}

}  // namespace standin
