// Device memory: allocations, who used them last, and copies.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "standin.h"

namespace standin {
namespace {

constexpr size_t ALIGNMENT = 256;
// Freed memory is not reused until this much more has been freed, so stale pointers stay stale.
constexpr size_t QUARANTINE_BYTES = 16 << 20;

struct Allocation {
    size_t bytes;
    int device;
    bool freed = false;
    Moment written{};
    // The last read on each stream since then.
    std::map<Stream*, uint64_t> reads{};
};

// Page-locked host memory that a copy reads.
struct Upload {
    const char* end;
    Moment read;
};

// Never freed, since other threads may still be at work when the process exits.
struct Heap {
    std::mutex mutex;
    std::map<uintptr_t, Allocation> allocations;
    std::deque<uintptr_t> quarantine;
    size_t quarantined = 0;
    size_t used[MAX_DEVICES] = {}, reserved[MAX_DEVICES] = {};
    // By the owner, then by the peer.
    bool admitted[MAX_DEVICES][MAX_DEVICES] = {};
    // Both by their first byte: the ends of page-locked blocks, and the last copies from within them.
    std::map<const char*, const char*> locked;
    std::map<const char*, Upload> uploads;
}& heap = *new Heap;

// With a gap at the end, so that no allocation begins where another ends.
size_t padded(size_t bytes) { return (bytes / ALIGNMENT + 2) * ALIGNMENT; }

// The entry, live or freed, that holds `address`. The heap must be locked.
std::pair<const uintptr_t, Allocation>* entry_at(uintptr_t address) {
    auto entry = heap.allocations.upper_bound(address);
    if (entry == heap.allocations.begin()) return nullptr;
    --entry;
    return address - entry->first < padded(entry->second.bytes) ? &*entry : nullptr;
}

// Finds the live allocation that holds all the bytes. The heap must be locked.
int find(const char* call, const void* pointer, size_t bytes, Allocation** found) {
    auto* entry = entry_at(uintptr_t(pointer));
    if (!entry) return reject(ILLEGAL_ADDRESS, "%s: %p is not device memory", call, pointer);
    *found = &entry->second;
    if (entry->second.freed) return reject(ILLEGAL_ADDRESS, "%s: %p was freed", call, pointer);
    size_t offset = uintptr_t(pointer) - entry->first, size = entry->second.bytes;
    if (offset <= size && bytes <= size - offset) return 0;
    return reject(ILLEGAL_ADDRESS, "%s: %zu bytes at offset %zu are out of bounds of a buffer of %zu",
                  call, bytes, offset, size);
}

int check_host(const char* call, const void* pointer) {
    std::lock_guard lock(heap.mutex);
    if (pointer && !entry_at(uintptr_t(pointer))) return 0;
    return reject(INVALID_VALUE, "%s: %p is not host memory", call, pointer);
}

int check_locked(const char* call, const char* from, size_t bytes) {
    std::lock_guard lock(heap.mutex);
    auto after = heap.locked.upper_bound(from);
    if (after != heap.locked.begin() && from + bytes <= std::prev(after)->second) return 0;
    return reject(INVALID_VALUE, "%s: %p is not page-locked, so the driver may wait for the stream", call, from);
}

// For a task. The host has refilled these bytes, so it must know that earlier copies of them are over.
int note_upload(const char* from, size_t bytes) {
    std::lock_guard lock(heap.mutex);
    bool over = true;
    auto after = heap.uploads.lower_bound(from + bytes);
    while (after != heap.uploads.begin() && std::prev(after)->second.end > from) {
        over &= host_has_seen(heap.uploads.extract(std::prev(after)).mapped().read);
    }
    heap.uploads[from] = {from + bytes, now()};
    return over ? 0 : reject(ILLEGAL_ADDRESS, "cuMemcpyHtoDAsync: %p was reused before a copy had read it", from);
}

void release(uintptr_t address) {
    std::lock_guard lock(heap.mutex);
    Allocation& allocation = heap.allocations.at(address);
    allocation.freed = true;
    heap.used[allocation.device] -= allocation.bytes;
    heap.quarantined += padded(allocation.bytes);
    heap.quarantine.push_back(address);
    for (; heap.quarantined > QUARANTINE_BYTES; heap.quarantine.pop_front()) {
        auto oldest = heap.allocations.extract(heap.quarantine.front());
        heap.quarantined -= padded(oldest.mapped().bytes);
        free(reinterpret_cast<void*>(oldest.key()));
    }
}

void set_freed(void* memory, bool freed) {
    std::lock_guard lock(heap.mutex);
    heap.allocations.at(uintptr_t(memory)).freed = freed;
}

int copy(const char* call, char* to, int to_device, const char* from, int from_device, size_t bytes,
         Stream* stream) {
    TRY(check_stream(call, stream));
    TRY(check_buffer(call, to, bytes, to_device));
    TRY(check_buffer(call, from, bytes, from_device));
    if (to < from + bytes && from < to + bytes) return reject(INVALID_VALUE, "%s: the ends overlap", call);
    if (is_dry()) return note_in_ledger("memcpy", {bytes, bytes}), 0;
    submit(stream, [=] {
        if (!access(call, from, bytes, Access::Read) && !access(call, to, bytes, Access::Write)) {
            memcpy(to, from, bytes);
        }
        return true;
    });
    return 0;
}

}  // namespace

Extent allocation_at(uintptr_t address) {
    std::lock_guard lock(heap.mutex);
    auto* entry = entry_at(address);
    if (!entry || entry->second.freed) return {};
    return {entry->first, entry->second.bytes, entry->second.device};
}

int check_buffer(const char* call, const void* pointer, size_t bytes, int device) {
    std::lock_guard lock(heap.mutex);
    Allocation* allocation;
    TRY(find(call, pointer, bytes, &allocation));
    if (allocation->device == device) return 0;
    return reject(ILLEGAL_ADDRESS, "%s: %p is on device %d, not %d", call, pointer, allocation->device, device);
}

int access(const char* call, const void* pointer, size_t bytes, Access how) {
    std::lock_guard lock(heap.mutex);
    Allocation* allocation;
    TRY(find(call, pointer, bytes, &allocation));
    bool ordered = comes_after(allocation->written);
    if (how == Access::Read) {
        allocation->reads[now().stream] = now().tick;
    } else {
        for (auto [stream, tick] : allocation->reads) ordered &= comes_after({stream, tick});
        allocation->reads.clear();
        allocation->written = now();
    }
    return ordered ? 0 : reject(ILLEGAL_ADDRESS, "%s: races with another stream's use of %p", call, pointer);
}

bool admits(int owner, int peer) {
    std::lock_guard lock(heap.mutex);
    return heap.admitted[owner][peer];
}

API int cuDeviceGetDefaultMemPool(void** pool, int device) {
    *pool = &heap.used[device];
    return 0;
}

API int cuMemPoolSetAttribute(void* pool, int attribute, void* value) {
    constexpr int RELEASE_THRESHOLD = 4;
    if (pool && value && attribute == RELEASE_THRESHOLD) return 0;
    return reject(INVALID_VALUE, "cuMemPoolSetAttribute: unknown attribute %d", attribute);
}

API int cuMemPoolSetAccess(size_t* pool, const int (*access)[3], size_t count) {
    constexpr int DEVICE = 1, READ_AND_WRITE = 3;
    const auto [kind, peer, rights] = *access;
    int owner = pool - heap.used;
    if (count != 1 || kind != DEVICE || rights != READ_AND_WRITE || peer == owner) {
        return reject(INVALID_VALUE, "cuMemPoolSetAccess: not one peer's right to read and write");
    }
    std::lock_guard lock(heap.mutex);
    heap.admitted[owner][peer] = true;
    return 0;
}

API int cuMemAllocAsync(void** pointer, size_t bytes, Stream* stream) {
    TRY(check_stream(__func__, stream));
    if (!bytes) return reject(INVALID_VALUE, "cuMemAllocAsync: asked for no bytes");
    int device = device_of(stream);
    std::unique_lock lock(heap.mutex);
    if (!is_dry() && bytes > DEVICE_BYTES - heap.used[device]) return OUT_OF_MEMORY;
    void* memory = aligned_alloc(ALIGNMENT, padded(bytes));
    if (!memory) return OUT_OF_MEMORY;
    heap.used[device] += bytes;
    heap.allocations.emplace(uintptr_t(memory), Allocation{bytes, device});
    bool grows = heap.used[device] > heap.reserved[device];
    if (grows) heap.reserved[device] = heap.used[device];
    bool is_shared = std::ranges::count(heap.admitted[device], true);
    lock.unlock();
    // A pool that grows maps the new memory on each device that may use it.
    if (grows && is_shared) drain_under_lock(device);
    // A graph's memory has one address, and is alive in each launch from this node to the one that frees it.
    bool is_node = stream == captured_stream();
    if (is_node) allocate_in_capture(memory, std::shared_ptr<void>(memory, [](void* own) { release(uintptr_t(own)); }));
    submit(stream, [=] {
        if (is_node) set_freed(memory, false);
        // All ones are NaN in every float, so a value that nobody wrote shows.
        if (!access("cuMemAllocAsync", memory, bytes, Access::Write) && !is_dry()) memset(memory, 0xff, bytes);
        return true;
    });
    if (is_dry()) note_in_ledger("allocate", {bytes});
    *pointer = memory;
    return 0;
}

API int cuMemFreeAsync(void* pointer, Stream* stream) {
    TRY(check_stream(__func__, stream));
    TRY(check_buffer(__func__, pointer, 1, device_of(stream)));
    if (allocation_at(uintptr_t(pointer)).begin != uintptr_t(pointer)) {
        return reject(INVALID_VALUE, "cuMemFreeAsync: %p is not the start of a buffer", pointer);
    }
    bool is_node = stream == captured_stream();
    if (is_node) {
        TRY(free_in_capture(pointer));
        set_freed(pointer, true);
    }
    submit(stream, [=] {
        if (access("cuMemFreeAsync", pointer, 1, Access::Write)) return true;
        is_node ? set_freed(pointer, true) : release(uintptr_t(pointer));
        return true;
    });
    return 0;
}

API int cuMemsetD8Async(char* to, unsigned char value, size_t bytes, Stream* stream) {
    TRY(check_stream(__func__, stream));
    TRY(check_buffer(__func__, to, bytes, device_of(stream)));
    if (is_dry()) return note_in_ledger("memset", {bytes}), 0;
    submit(stream, [=] {
        if (!access("cuMemsetD8Async", to, bytes, Access::Write)) memset(to, value, bytes);
        return true;
    });
    return 0;
}

API int cuMemHostAlloc(char** pointer, size_t bytes, unsigned) {
    TRY(check_current(__func__, current_device()));
    load(__func__);
    if (!(*pointer = static_cast<char*>(malloc(bytes)))) return OUT_OF_MEMORY;
    std::lock_guard lock(heap.mutex);
    heap.locked[*pointer] = *pointer + bytes;
    return 0;
}

API int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    TRY(forbid_in_capture(__func__));
    TRY(check_stream(__func__, stream));
    TRY(check_buffer(__func__, to, bytes, device_of(stream)));
    TRY(check_host(__func__, from));
    TRY(check_locked(__func__, from, bytes));
    if (is_dry()) return note_in_ledger("upload", {bytes}), 0;
    submit(stream, [=] {
        if (!note_upload(from, bytes) && !access("cuMemcpyHtoDAsync", to, bytes, Access::Write)) {
            memcpy(to, from, bytes);
        }
        return true;
    });
    return 0;
}

API int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    TRY(forbid_in_capture(__func__));
    TRY(check_stream(__func__, stream));
    TRY(check_buffer(__func__, from, bytes, device_of(stream)));
    TRY(check_host(__func__, to));
    if (is_dry()) return memset(to, 0, bytes), note_in_ledger("download", {bytes}), 0;
    // A copy to pageable memory waits for its stream within the driver.
    wait_under_lock(device_of(stream), [=](Stream* other) { return other == stream; });
    submit(stream, [=] {
        if (access("cuMemcpyDtoHAsync", from, bytes, Access::Read)) return true;
        on_synchronize([=, staged = std::vector<char>(from, from + bytes)] { memcpy(to, staged.data(), bytes); });
        return true;
    });
    return 0;
}

API int cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    return copy(__func__, to, current_device(), from, current_device(), bytes, stream);
}

API int cuMemcpyPeerAsync(char* to, void* to_context, const char* from, void* from_context, size_t bytes,
                          Stream* stream) {
    return copy(__func__, to, device_of_context(to_context), from, device_of_context(from_context), bytes, stream);
}

}  // namespace standin
