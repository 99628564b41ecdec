// The driver's lock. Some calls wait for the GPU while they hold it, and all other calls wait for it.
// With STANDIN_LOCK=context each device has its own. By default, or with STANDIN_LOCK=process, there
// is one for all devices, and a load waits for all of them.
#include <atomic>
#include <cstring>

#include "standin.h"

namespace standin {
namespace {

std::atomic<bool> locks[MAX_DEVICES];

bool is_process_wide() {
    static const bool answer = [] {
        const char* model = getenv("STANDIN_LOCK");
        if (!model || !strcmp(model, "process")) return true;
        if (strcmp(model, "context")) reject(INVALID_VALUE, "STANDIN_LOCK is %s, not context or process", model);
        return false;
    }();
    return answer;
}

std::atomic<bool>& lock_of(int device) { return locks[is_process_wide() ? 0 : device]; }

}  // namespace

bool is_locked(int device) { return lock_of(device); }

API bool standinIsLocked(int device) { return is_locked(device); }

void pass_lock(int device) {
    while (is_locked(device)) pause();
}

void wait_under_lock(int device, const std::function<bool(Stream*)>& is_awaited) {
    while (lock_of(device).exchange(true)) pause();
    while (any_stalled(is_awaited)) pause();
    lock_of(device) = false;
}

void drain_under_lock(int device) {
    wait_under_lock(device, [=](Stream* stream) { return is_process_wide() || device_of(stream) == device; });
}

void check_no_collective(const char* call, int device) {
    if (has_unfinished_collective(device)) reject(0, "%s: it loads behind an unfinished collective", call);
}

void load(const char* call) {
    forbid_in_capture(call);
    check_no_collective(call, current_device());
    drain_under_lock(current_device());
}

}  // namespace standin
