// What the parts of the stand-in share: misuse reports, devices, streams and device memory.
//
//   driver.cpp   devices, contexts and misuse reports     memory.cpp   allocations and copies
//   stream.cpp   streams, events and their order          module.cpp   kernels, a fiber per thread
//   cublas.cpp   matrix products                          nvrtc.cpp    g++ in the place of NVRTC
//   nccl.h       collectives, with a map of its own       ledger.cpp   dry runs that count traffic
//   lock.cpp     calls that hold up other threads         graph.cpp    capture, and graphs
//
// Functions that give an `int` give a CUresult, which is 0 for success.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))

#define TRY(call)                           \
    do {                                    \
        if (int code = (call)) return code; \
    } while (false)

namespace standin {

enum : int {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_WRONG_THREAD = 908,
};

constexpr int MAX_DEVICES = 64;
constexpr size_t DEVICE_BYTES = size_t(8) << 30;

// Reports a misuse and ends the process, so that no caller can swallow it. On a thread that has
// called `standinTolerateMisuse` it returns `code` instead.
int reject(int code, const char* format, ...) __attribute__((format(printf, 2, 3)));

// Whether work is only written down, and never done.
bool is_dry();
// A line has the name, a digest of the grid and the arguments but for the buffers' places, and each operand's bytes.
void note_in_ledger(const char* name, const std::vector<size_t>& operands, uint64_t digest = 0);

// The cards' compute capability, as in sm_90.
inline int architecture() {
    const char* chosen = getenv("STANDIN_ARCHITECTURE");
    return chosen ? atoi(chosen) : 90;
}

// The kernel that STANDIN_BROKEN names, or "". It does nothing, as if the card or its compiler were at fault.
const char* broken_kernel();

// The device whose context is current on this thread, or -1.
int current_device();
// The device of a context.
int device_of_context(const void* context);
// Rejects `call` unless `device` is current. Any call but NCCL's then waits for the driver's lock.
int check_current(const char* call, int device);

// What a CUstream points to.
struct Stream;
// Rejects `call` unless the stream is alive and its device is current.
int check_stream(const char* call, Stream* stream);
int device_of(Stream* stream);

// Work on a stream. It is called, on any thread, until it returns true; the stream's later work
// waits until then. It must not block, nor call the driver.
using Task = std::function<bool()>;
// Queues a task, and runs it at once if the stream is idle.
void submit(Stream* stream, Task task);
// Whether one of these streams has a task that cannot finish yet.
bool any_stalled(const std::function<bool(Stream*)>& among);
// Sleeps between two looks.
void pause();

// The stream that this thread is capturing, if it is capturing one.
Stream* captured_stream();
// Rejects `call`, and spoils the capture, if this thread is capturing. That is for a call which waits, loads,
// or touches the host's memory.
int forbid_in_capture(const char* call);
// Rejects `call` if another thread is capturing `stream`, or if its capture has been spoiled.
int check_capture(const char* call, Stream* stream);
// Adds `task` to the graph that this thread is capturing.
void add_node(Task task);
// Gives that graph memory, which lives as long as `keeper`. It must `free_in_capture` it.
void allocate_in_capture(void* memory, std::shared_ptr<void> keeper);
int free_in_capture(void* memory);

// Whether a thread holds the driver's lock for `device`.
bool is_locked(int device);
// Waits until none does.
void pass_lock(int device);
// Holds that lock until the awaited streams are idle.
void wait_under_lock(int device, const std::function<bool(Stream*)>& is_awaited);
// Holds it until every stream that it covers is idle.
void drain_under_lock(int device);
// Whether NCCL has work on a stream of `device`.
bool has_unfinished_collective(int device);
// Rejects `call` if it has. On a thread that tolerates misuse, the call goes on.
void check_no_collective(const char* call, int device);
// What it takes to load code, make a library's handle or lock pages: both of the above.
void load(const char* call);

// Rejects `call` unless the bytes lie within one live allocation of `device`.
int check_buffer(const char* call, const void* pointer, size_t bytes, int device);

// Whether kernels on device `peer` may use the memory of device `owner`.
bool admits(int owner, int peer);

enum class Access { Read, Write };
// For a task, before it touches device memory. Rejects `call` unless the bytes are still alive, and
// events or the host have ordered this after each conflicting use of them on another stream.
int access(const char* call, const void* pointer, size_t bytes, Access how);

// A task's place on its stream.
struct Moment {
    Stream* stream = nullptr;
    uint64_t tick = 0;
};
// The moment of the task that this thread is running.
Moment now();
// Whether the running task is certain to come after `moment`, however real hardware would schedule.
bool comes_after(Moment moment);
// Whether the host has waited for `moment`, or found it past.
bool host_has_seen(Moment moment);
// For a task: holds `delivery` back until the host synchronises with the stream.
void on_synchronize(std::function<void()> delivery);

// The live allocation that holds `address`. It has no bytes if there is none.
struct Extent {
    uintptr_t begin = 0;
    size_t bytes = 0;
    int device = -1;
};
Extent allocation_at(uintptr_t address);

}  // namespace standin
