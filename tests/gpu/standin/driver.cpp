// Devices, contexts and misuse reports. STANDIN_DEVICES sets the number of devices, and STANDIN_DRIVER
// the newest CUDA that the driver runs, as in 12040.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "standin.h"

namespace standin {
namespace {

// A context is the address of its device's entry.
char contexts[MAX_DEVICES];
thread_local void* current;
thread_local bool tolerant;
thread_local char last_misuse[512];

int device_count() {
    const char* count = getenv("STANDIN_DEVICES");
    return count ? std::clamp(atoi(count), 0, MAX_DEVICES) : 8;
}

int check_device(int device) { return device >= 0 && device < device_count() ? 0 : INVALID_DEVICE; }

}  // namespace

int reject(int code, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_misuse, sizeof last_misuse, format, arguments);
    va_end(arguments);
    if (tolerant) return code;
    fprintf(stderr, "CUDA stand-in: %s\n", last_misuse);
    abort();
}

const char* broken_kernel() {
    static const char* name = getenv("STANDIN_BROKEN");
    return name ? name : "";
}

int device_of_context(const void* context) {
    uintptr_t index = uintptr_t(context) - uintptr_t(contexts);
    return index < MAX_DEVICES ? int(index) : -1;
}

int current_device() { return device_of_context(current); }

int check_current(const char* call, int device) {
    if (!current) return reject(INVALID_CONTEXT, "%s: no context is current on this thread", call);
    if (current_device() != device) {
        return reject(INVALID_CONTEXT, "%s: device %d is current, not %d", call, current_device(), device);
    }
    if (strncmp(call, "nccl", 4)) pass_lock(device);
    return 0;
}

API void standinTolerateMisuse() { tolerant = true; }

// Gives this thread's last misuse, and forgets it.
API void standinTakeMisuse(char* text, size_t capacity) {
    snprintf(text, capacity, "%s", last_misuse);
    last_misuse[0] = 0;
}

API int cuInit(unsigned) { return device_count() ? 0 : NO_DEVICE; }

API int cuDriverGetVersion(int* version) {
    const char* chosen = getenv("STANDIN_DRIVER");
    *version = chosen ? atoi(chosen) : 13000;
    return 0;
}

API int cuGetErrorString(int code, const char** text) {
    *text = code == OUT_OF_MEMORY ? "out of memory"
            : code == NO_DEVICE   ? "no CUDA-capable device is detected"
                                  : "refused by the stand-in";
    return 0;
}

API int cuDeviceGetCount(int* count) {
    *count = device_count();
    return 0;
}

API int cuDeviceGet(int* device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

API int cuDeviceGetName(char* name, int capacity, int device) {
    snprintf(name, capacity, "Stand-in on host memory%s%s", is_dry() ? ", dry" : *broken_kernel() ? ", without " : "",
             broken_kernel());
    return check_device(device);
}

API int cuDeviceTotalMem_v2(size_t* bytes, int device) {
    *bytes = DEVICE_BYTES;
    return check_device(device);
}

API int cuDeviceGetAttribute(int* value, int attribute, int device) {
    enum { MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MEMORY_POOLS = 115 };
    switch (attribute) {
        // With so few, small tensors already take several turns of a kernel's loop.
        case MULTIPROCESSORS: *value = is_dry() ? 132 : 1; break;
        case CAPABILITY_MAJOR: *value = architecture() / 10; break;
        case CAPABILITY_MINOR: *value = architecture() % 10; break;
        case MEMORY_POOLS: *value = 1; break;
        default: return reject(INVALID_VALUE, "cuDeviceGetAttribute: unknown attribute %d", attribute);
    }
    return check_device(device);
}

API int cuDeviceCanAccessPeer(int* linked, int device, int peer) {
    *linked = device != peer;
    TRY(check_device(device));
    return check_device(peer);
}

API int cuDevicePrimaryCtxRetain(void** context, int device) {
    TRY(check_device(device));
    *context = &contexts[device];
    return 0;
}

API int cuCtxGetCurrent(void** context) {
    *context = current;
    return 0;
}

API int cuCtxSetCurrent(void* context) {
    if (context && device_of_context(context) < 0) {
        return reject(INVALID_CONTEXT, "cuCtxSetCurrent: %p is not a context", context);
    }
    if (context) pass_lock(device_of_context(context));
    current = context;
    return 0;
}

}  // namespace standin
