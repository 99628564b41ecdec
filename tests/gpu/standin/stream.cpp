// Streams and events. Work runs as soon as it can, mostly on the thread that submits it, which would
// hide races. So each stream also keeps a vector clock of the work that it is certain to follow.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "standin.h"

namespace standin {

using Clock = std::map<Stream*, uint64_t>;

// Never freed, because allocations remember the streams that used them.
struct Stream {
    int device;
    std::atomic<bool> destroyed{false};
    // The last task that the host has seen finished. All later work, anywhere, follows it.
    std::atomic<uint64_t> seen{0};

    // Held while a task runs, and guards the rest.
    std::mutex mutex;
    std::deque<Task> queue;
    uint64_t tick = 1;
    Clock follows;
    std::vector<std::function<void()>> deliveries;
};

namespace {

// One recording of an event.
struct Mark {
    std::atomic<bool> reached{false};
    Clock clock;
};

struct Event {
    int device;
    std::shared_ptr<Mark> mark;
};

// The streams whose first task could not finish. Never freed: a thread polls them until exit.
struct Stalled {
    std::mutex mutex;
    std::condition_variable changed;
    std::set<Stream*> streams;
    std::once_flag poller;
}& stalled = *new Stalled;

thread_local Stream* running;
thread_local uint64_t host_waits;

// Runs a locked stream's tasks, and says whether all of them finished.
bool drain(Stream* stream) {
    running = stream;
    for (; !stream->queue.empty() && stream->queue.front()(); stream->tick++) stream->queue.pop_front();
    running = nullptr;
    return stream->queue.empty();
}

void retry_stalled() {
    std::unique_lock lock(stalled.mutex);
    std::set<Stream*> streams = stalled.streams;
    lock.unlock();
    for (Stream* stream : streams) {
        std::lock_guard running_tasks(stream->mutex);
        if (!drain(stream)) continue;
        std::lock_guard leaving(stalled.mutex);
        stalled.streams.erase(stream);
    }
}

void poll_stalled() {
    for (;; pause()) {
        std::unique_lock lock(stalled.mutex);
        stalled.changed.wait(lock, [] { return !stalled.streams.empty(); });
        lock.unlock();
        retry_stalled();
    }
}

std::shared_ptr<Mark> record(Stream* stream) {
    auto mark = std::make_shared<Mark>();
    submit(stream, [=] {
        std::erase_if(stream->follows, [](auto& entry) { return entry.second <= entry.first->seen; });
        mark->clock = stream->follows;
        mark->clock[stream] = stream->tick;
        return mark->reached = true;
    });
    return mark;
}

// Whether the mark has been reached. If so, the host knows it from now on.
bool observe(const Mark& mark) {
    if (!mark.reached) retry_stalled();
    if (!mark.reached) return false;
    for (auto [stream, tick] : mark.clock) {
        uint64_t seen = stream->seen;
        while (seen < tick && !stream->seen.compare_exchange_weak(seen, tick)) {}
    }
    return true;
}

void wait_for(const Mark& mark) {
    for (host_waits++; !observe(mark);) pause();
}

constexpr uintptr_t LEGACY = 1, PER_THREAD = 2;

// Never freed, as no stream is.
struct DefaultStreams {
    std::mutex mutex;
    Stream* legacy[MAX_DEVICES] = {};
    std::vector<Stream*> per_thread[MAX_DEVICES];
}& defaults = *new DefaultStreams;

void wait_on_device(Stream* stream, std::shared_ptr<Mark> mark) {
    submit(stream, [stream, mark] {
        if (!mark->reached) return false;
        for (auto [other, tick] : mark->clock) {
            stream->follows[other] = std::max(stream->follows[other], tick);
        }
        return true;
    });
}

// The stream that `handle` stands for on the current device. What is next put on the legacy stream follows
// the work of each thread's default stream. Neither kind is ordered with ours, which are non-blocking.
Stream* resolve(Stream* handle) {
    thread_local Stream* own[MAX_DEVICES];
    const int device = current_device();
    if (device < 0 || (uintptr_t(handle) != LEGACY && uintptr_t(handle) != PER_THREAD)) return handle;
    std::lock_guard lock(defaults.mutex);
    Stream*& stream = uintptr_t(handle) == LEGACY ? defaults.legacy[device] : own[device];
    if (!stream) {
        (stream = new Stream)->device = device;
        if (uintptr_t(handle) == PER_THREAD) defaults.per_thread[device].push_back(stream);
    }
    if (uintptr_t(handle) == LEGACY) {
        for (Stream* other : defaults.per_thread[device]) wait_on_device(stream, record(other));
    }
    return stream;
}

int check_recorded(const char* call, Event* event) {
    return event && event->mark ? 0 : reject(INVALID_HANDLE, "%s: the event was never recorded", call);
}

}  // namespace

void pause() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

bool any_stalled(const std::function<bool(Stream*)>& among) {
    std::lock_guard lock(stalled.mutex);
    return std::ranges::any_of(stalled.streams, among);
}

int device_of(Stream* stream) { return stream->device; }

int check_stream(const char* call, Stream* stream) {
    // Handles 0, 1 and 2 name default streams, which our own streams do not wait for. Only events may use 1 and 2.
    if (uintptr_t(stream) <= 2) return reject(INVALID_HANDLE, "%s: used the default stream", call);
    if (stream->destroyed) return reject(INVALID_HANDLE, "%s: the stream was destroyed", call);
    TRY(check_capture(call, stream));
    return check_current(call, stream->device);
}

void submit(Stream* stream, Task task) {
    if (stream == captured_stream()) return add_node(std::move(task));
    std::lock_guard running_tasks(stream->mutex);
    stream->queue.push_back(std::move(task));
    if (drain(stream)) return;
    std::call_once(stalled.poller, [] { std::thread(poll_stalled).detach(); });
    std::lock_guard lock(stalled.mutex);
    stalled.streams.insert(stream);
    stalled.changed.notify_one();
}

Moment now() { return {running, running->tick}; }

bool host_has_seen(Moment moment) { return !moment.stream || moment.tick <= moment.stream->seen; }

bool comes_after(Moment moment) {
    if (moment.stream == running || host_has_seen(moment)) return true;
    auto known = running->follows.find(moment.stream);
    return known != running->follows.end() && moment.tick <= known->second;
}

void on_synchronize(std::function<void()> delivery) { running->deliveries.push_back(std::move(delivery)); }

// How often this thread has waited for a stream or an event.
API uint64_t standinHostWaits() { return host_waits; }

// A handle by which a test, as another library, can put any work on a default stream.
API Stream* standinDefaultStream(Stream* handle) { return resolve(handle); }

// Holds the later work of `stream` back until `*is_open`, as a long kernel would.
API void standinStall(Stream* stream, const std::atomic<bool>* is_open) {
    submit(stream, [=] { return is_open->load(); });
}

API int cuStreamCreate(Stream** stream, unsigned) {
    TRY(check_current(__func__, current_device()));
    *stream = new Stream;
    (*stream)->device = current_device();
    return 0;
}

API int cuStreamDestroy_v2(Stream* stream) {
    TRY(check_stream(__func__, stream));
    stream->destroyed = true;
    return 0;
}

API int cuStreamSynchronize(Stream* stream) {
    TRY(forbid_in_capture(__func__));
    TRY(check_stream(__func__, stream));
    submit(stream, [=] {
        for (auto& deliver : stream->deliveries) deliver();
        stream->deliveries.clear();
        return true;
    });
    wait_for(*record(stream));
    return 0;
}

API int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    TRY(forbid_in_capture(__func__));
    TRY(check_stream(__func__, stream = resolve(stream)));
    TRY(check_recorded(__func__, event));
    wait_on_device(stream, event->mark);
    return 0;
}

API int cuEventCreate(Event** event, unsigned) {
    TRY(check_current(__func__, current_device()));
    *event = new Event{current_device(), nullptr};
    return 0;
}

API int cuEventDestroy_v2(Event* event) {
    pass_lock(event->device);
    delete event;
    return 0;
}

API int cuEventRecord(Event* event, Stream* stream) {
    TRY(forbid_in_capture(__func__));
    TRY(check_stream(__func__, stream = resolve(stream)));
    TRY(check_current(__func__, event->device));
    event->mark = record(stream);
    return 0;
}

API int cuEventSynchronize(Event* event) {
    TRY(forbid_in_capture(__func__));
    TRY(check_recorded(__func__, event));
    pass_lock(event->device);
    wait_for(*event->mark);
    return 0;
}

API int cuEventQuery(Event* event) {
    TRY(forbid_in_capture(__func__));
    TRY(check_recorded(__func__, event));
    pass_lock(event->device);
    return observe(*event->mark) ? 0 : NOT_READY;
}

}  // namespace standin
