// Runs kernels. Each CUDA thread is a fiber, and blocks run one after another. A warp runs as far
// ahead of the others as barriers let it, and every other block runs backwards, so a missing barrier
// gives wrong numbers. A kernel may touch only the buffers that its arguments point into.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "kernel.h"
#include "standin.h"

#ifndef __x86_64__
#error "The stand-in switches fibers in x86-64 assembly."
#endif

// Saves this fiber's registers and stack pointer, and resumes another.
extern "C" void standin_switch(void** save, void* resume);
asm(R"(.pushsection .text
standin_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax; jmp *%rax
.popsection)");

namespace standin {
namespace {

constexpr unsigned WARP = 32;
constexpr size_t MAX_ARGUMENT_BYTES = 4096;
// Not a power of two, or the tops of all stacks would compete for the same cache lines.
constexpr size_t STACK_BYTES = (32 << 10) + 192;
constexpr size_t SCRATCH_BYTES = MAX_ARGUMENT_BYTES + MAX_THREADS * STACK_BYTES;
// What a block may have of shared memory on sm_90 without asking, and at most.
constexpr unsigned USUAL_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 227 << 10;

enum Status { New, AtWarp, AtBlock, Done, Faulted };

struct Fiber {
    void* stack;
    Status status;
};

struct Module {
    void* library;
    int device;
    State* state;

    // Held while a kernel runs, and guards the rest.
    std::mutex mutex{};
    // The arguments, then the stacks.
    char* scratch = nullptr;
    const Kernel* kernel = nullptr;
    void* scheduler = nullptr;
    Fiber fibers[MAX_THREADS] = {};
    unsigned stacks_in_use = 0;
    unsigned long bad_address = 0, bad_bytes = 0;
    const char* misuse = nullptr;
    // With a gap at each end, so that it borders on nothing that a kernel may touch.
    alignas(128) unsigned char shared[128 + MOST_SHARED_BYTES + 128] = {};
};

struct Function {
    Module* module;
    const Kernel* kernel;
    std::string name;
    std::atomic<unsigned> most_shared_bytes = USUAL_SHARED_BYTES;
};

thread_local Module* active __attribute__((tls_model("initial-exec")));

void suspend(Status status) {
    Fiber& fiber = active->fibers[active->state->thread.x];
    fiber.status = status;
    standin_switch(&fiber.stack, active->scheduler);
}

void start() {
    active->kernel->run(active->scratch);
    suspend(Done);
}

// Runs a thread until it waits or ends.
Status resume(Module& module, unsigned thread) {
    Fiber& fiber = module.fibers[thread];
    bool fresh = fiber.status == New;
    if (fresh) {
        char* top = module.scratch + MAX_ARGUMENT_BYTES + ++module.stacks_in_use * STACK_BYTES;
        void** entry = reinterpret_cast<void**>(top) - 2;
        *entry = reinterpret_cast<void*>(start);
        fiber.stack = entry - 6;
    }
    module.state->thread.x = thread;
    standin_switch(&module.scheduler, fiber.stack);
    if (fresh && fiber.status == Done) module.stacks_in_use--;
    return fiber.status;
}

int explain_fault(Module& module, const char* name) {
    if (module.misuse) return reject(ILLEGAL_ADDRESS, "%s: %s", name, std::exchange(module.misuse, nullptr));
    void* address = reinterpret_cast<void*>(module.bad_address);
    TRY(check_buffer(name, address, module.bad_bytes, module.device));
    return reject(ILLEGAL_ADDRESS, "%s: %p is misaligned, or out of bounds of every argument", name, address);
}

int run_block(Module& module, const char* name, bool backwards) {
    unsigned threads = module.state->block_size.x;
    auto nth = [&](unsigned i) { return backwards ? threads - 1 - i : i; };
    for (unsigned i = 0; i < threads; i++) module.fibers[i].status = New;
    module.stacks_in_use = 0;
    memset(module.state->shared, 0xff, module.state->regions[SHARED].bytes);
    for (;;) {
        unsigned done = 0;
        for (unsigned warp = 0; warp < threads; warp += WARP) {
            for (unsigned shuffling = WARP; shuffling;) {
                shuffling = 0;
                for (unsigned i = warp; i < warp + WARP; i++) {
                    Status status = resume(module, nth(i));
                    if (status == Faulted) return explain_fault(module, name);
                    shuffling += status == AtWarp;
                    done += status == Done;
                }
                if (shuffling % WARP) return reject(ILLEGAL_ADDRESS, "%s: part of a warp missed a shuffle", name);
            }
        }
        if (done == threads) return 0;
        if (done) return reject(ILLEGAL_ADDRESS, "%s: part of a block missed a barrier", name);
    }
}

// The buffers of a device that arguments point into, each once.
std::vector<Extent> buffers_among(const std::vector<uint64_t>& words, int device) {
    std::vector<Extent> buffers;
    for (uint64_t word : words) {
        Extent buffer = word >> 16 ? allocation_at(word) : Extent{};
        if (buffer.device == device && !std::ranges::count(buffers, buffer.begin, &Extent::begin)) {
            buffers.push_back(buffer);
        }
    }
    return buffers;
}

// Lets the kernel touch its stacks, its own image, its shared memory, and the buffers that it was given.
void grant_regions(Module& module, unsigned shared_bytes, std::vector<Extent> buffers) {
    State& state = *module.state;
    std::ranges::sort(buffers, {}, &Extent::begin);
    state.regions[STACKS] = {uintptr_t(module.scratch), SCRATCH_BYTES, false, false};
    state.regions[IMAGE] = {uintptr_t(state.image_begin), size_t(state.image_end - state.image_begin), false, false};
    state.regions[SHARED] = {uintptr_t(state.shared), shared_bytes, false, false};
    state.regions[BUFFERS] = {};
    state.region_count = BUFFERS;
    for (const Extent& buffer : buffers) {
        state.regions[state.region_count++] = {buffer.begin, buffer.bytes, false, false};
    }
}

int run(const Function& function, unsigned blocks, unsigned threads, unsigned shared_bytes,
        const std::vector<uint64_t>& words) {
    Module& module = *function.module;
    State& state = *module.state;
    const char* name = function.name.c_str();
    std::lock_guard lock(module.mutex);
    active = &module;
    module.kernel = function.kernel;
    memcpy(module.scratch, words.data(), words.size() * sizeof words[0]);
    grant_regions(module, shared_bytes, buffers_among(words, module.device));
    state.grid_size = {blocks, 1, 1};
    state.block_size = {threads, 1, 1};
    for (state.block.x = 0; state.block.x < blocks; state.block.x++) {
        TRY(run_block(module, name, (state.block.x + now().tick) % 2));
    }
    for (unsigned i = BUFFERS; i < state.region_count; i++) {
        const Region& region = state.regions[i];
        if (!region.read && !region.written) continue;
        Access how = region.written ? Access::Write : Access::Read;
        TRY(access(name, reinterpret_cast<void*>(region.begin), region.bytes, how));
    }
    return 0;
}

}  // namespace

API int cuModuleLoadData(Module** loaded, const char* image) {
    TRY(check_current(__func__, current_device()));
    load(__func__);
    Image header;
    memcpy(&header, image, sizeof header);
    if (header.magic != Image::MAGIC) return reject(INVALID_IMAGE, "cuModuleLoadData: not the stand-in's image");
    // The file stays open, because the loader would take another of the same name for this one.
    int file = memfd_create("kernels", MFD_CLOEXEC);
    if (write(file, image + sizeof header, header.bytes) != ssize_t(header.bytes)) return OUT_OF_MEMORY;
    void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    if (!library) return reject(INVALID_IMAGE, "cuModuleLoadData: %s", dlerror());
    void* scratch = mmap(nullptr, SCRATCH_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (scratch == MAP_FAILED) return OUT_OF_MEMORY;
    madvise(scratch, SCRATCH_BYTES, MADV_NOHUGEPAGE);

    State* state = *static_cast<State**>(dlsym(library, "standin_state"));
    state->wait = [](State*, Barrier barrier) { suspend(barrier == Barrier::Warp ? AtWarp : AtBlock); };
    state->fault = [](State*, unsigned long address, unsigned long bytes) {
        active->bad_address = address;
        active->bad_bytes = bytes;
        suspend(Faulted);
    };
    state->misuse = [](const char* what) {
        active->misuse = what;
        suspend(Faulted);
    };
    *loaded = new Module{library, current_device(), state};
    (*loaded)->scratch = static_cast<char*>(scratch);
    state->shared = (*loaded)->shared + 128;
    return 0;
}

API int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    TRY(check_current(__func__, module->device));
    // The driver loads each kernel of a module only now.
    load(__func__);
    void* kernel = dlsym(module->library, (std::string("standin_kernel_") + name).c_str());
    if (!kernel) return reject(NOT_FOUND, "cuModuleGetFunction: there is no kernel %s", name);
    if (const char* witness = getenv("STANDIN_WITNESS")) std::ofstream(witness, std::ios::app) << name << '\n';
    *function = new Function{module, static_cast<const Kernel*>(kernel), name};
    return 0;
}

API int cuFuncSetAttribute(Function* function, int attribute, int value) {
    constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    TRY(check_current(__func__, function->module->device));
    const unsigned most = architecture() == 90 ? MOST_SHARED_BYTES : 99 << 10;
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES || unsigned(value) > most) {
        return reject(INVALID_VALUE, "cuFuncSetAttribute: attribute %d cannot be %d", attribute, value);
    }
    function->most_shared_bytes = value;
    return 0;
}

// Takes launches of one dimension and whole warps, whose arguments come as one buffer of known size.
API int cuLaunchKernel(Function* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                       unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream* stream,
                       void** parameters, void** extra) {
    const char* name = function->name.c_str();
    TRY(check_stream(name, stream));
    TRY(check_current(name, function->module->device));
    bool flat = blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1;
    if (!flat || !blocks || blocks >> 31 || !threads || threads > function->kernel->most_threads || threads % WARP) {
        return reject(INVALID_VALUE, "%s: bad grid of %u blocks of %u threads", name, blocks, threads);
    }
    if (shared_bytes > function->most_shared_bytes) {
        return reject(INVALID_VALUE, "%s: was not allowed %u bytes of shared memory", name, shared_bytes);
    }
    enum : uintptr_t { END, BUFFER_POINTER, BUFFER_SIZE };
    auto tag = [&](int i) { return uintptr_t(extra[i]); };
    if (parameters || !extra || tag(0) != BUFFER_POINTER || tag(2) != BUFFER_SIZE || tag(4) != END) {
        return reject(INVALID_VALUE, "%s: the arguments are not one buffer", name);
    }
    size_t bytes = *static_cast<size_t*>(extra[3]), expected = function->kernel->argument_bytes;
    if (bytes != expected || bytes > MAX_ARGUMENT_BYTES) {
        return reject(INVALID_VALUE, "%s: takes %zu bytes of arguments, not %zu", name, expected, bytes);
    }
    std::vector<uint64_t> words((bytes + 7) / 8);
    memcpy(words.data(), extra[1], bytes);
    if (is_dry()) {
        std::vector<size_t> operands;
        for (const Extent& buffer : buffers_among(words, function->module->device)) operands.push_back(buffer.bytes);
        uint64_t digest = uint64_t(blocks) << 32 | threads;
        for (uint64_t word : words) digest = digest * 0x100000001b3 + (word - allocation_at(word).begin);
        return note_in_ledger(name, operands, digest), 0;
    }
    if (function->name == broken_kernel()) return 0;
    submit(stream, [=, words = std::move(words)] {
        run(*function, blocks, threads, shared_bytes, words);
        return true;
    });
    return 0;
}

}  // namespace standin
