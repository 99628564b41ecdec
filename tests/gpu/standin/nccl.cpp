// NCCL's communicators and calls. Only non-blocking ones are served, and none of their calls takes
// effect until it has been polled twice, so a caller that does not poll gets nowhere.
#include "nccl.h"

#include <unistd.h>

#include <cstring>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace standin::nccl {
namespace {

struct UniqueId {
    char folder[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

// One communicator's calls within a group.
struct Batch {
    Communicator* communicator;
    Stream* stream;
    std::vector<Call> calls{};
};

// The calls since ncclGroupStart on this thread, by device.
thread_local struct {
    int depth = 0;
    std::map<int, Batch> batches;
} group;

// A batch that has been put on its stream.
struct Launch {
    Moment moment;
    std::atomic<bool> finished{false};
};

// NCCL's work on one device. Never freed, since streams may run until exit.
struct Device {
    std::mutex mutex;
    std::shared_ptr<Launch> last;
    std::atomic<int> unfinished{0};
}* const devices = new Device[MAX_DEVICES];

std::atomic<int> alive;
std::mutex last_error_mutex;
char last_error[512];

// Whether STANDIN_NCCL_FAULT is `fault`.
bool is_injected(const std::string& fault) {
    const char* wanted = getenv("STANDIN_NCCL_FAULT");
    return wanted && fault == wanted;
}

// Holds a communicator for one call.
struct Use {
    Communicator* self;
    int code = 0;

    Use(const char* call, Communicator* self) : self(self) {
        if (!self || self->ended) {
            code = reject(INVALID_ARGUMENT, "%s: the communicator is null or has ended", call);
        } else if (self->in_use.exchange(true)) {
            code = reject(INVALID_USAGE, "%s: another thread is using the communicator", call);
        }
    }
    ~Use() {
        if (!code) self->in_use = false;
    }
};

int check_ready(const char* call, Communicator* self) {
    if (self->pending) return reject(INVALID_ARGUMENT, "%s: the last call is still in progress", call);
    return check_current(call, self->device);
}

int begin(Communicator* self, std::function<bool()> rest) {
    self->pending = [rest, polls = 0]() mutable { return ++polls > 1 && rest(); };
    return IN_PROGRESS;
}

std::filesystem::path seat(const Communicator* self, int member) {
    return self->folder / ("member" + std::to_string(member));
}

// What tells one GPU from the others of a job.
std::string identity(int device) {
    char host[256] = {};
    gethostname(host, sizeof host - 1);
    const char* id = getenv("NCCL_HOSTID");
    return std::string(id ? id : host) + " " + std::to_string(device);
}

// Within a process, NCCL's kernels use the buffers of their peers directly.
int check_admitted(const std::string& id, int device) {
    static std::mutex mutex;
    static std::map<std::string, std::set<int>> members;
    std::lock_guard lock(mutex);
    for (int peer : members[id]) {
        if (peer == device || (admits(peer, device) && admits(device, peer))) continue;
        return reject(INVALID_USAGE, "devices %d and %d may not use each other's memory pools", peer, device);
    }
    members[id].insert(device);
    return SUCCESS;
}

bool all_have_joined(Communicator* self) {
    std::set<std::string> gpus;
    for (int member = 0; member < self->size; member++) {
        std::string gpu;
        if (!collect(seat(self, member), &gpu)) return false;
        if (!gpus.insert(gpu).second) self->fail(INVALID_USAGE, "Duplicate GPU detected");
    }
    return true;
}

bool all_have_finalized(Communicator* self) {
    for (int member = 0; member < self->size; member++) {
        if (!exists(seat(self, member) += ".finalized")) return !exists(self->folder);
    }
    return true;
}

void end(Communicator* self) {
    // For the peers, the folder goes all at once.
    std::string ended = self->folder.string() + ".ended";
    std::error_code ignored;
    if (rename(self->folder.c_str(), ended.c_str()) == 0) std::filesystem::remove_all(ended, ignored);
    self->ended = true;
    alive--;
}

// The kernels of two communicators may each keep the other from running. So each launch on a device
// must be certain to come after the one before.
void launch(const Batch& batch) {
    Communicator* self = batch.communicator;
    bool fails = is_injected("async:" + std::to_string(self->member) + ":" + std::to_string(++self->launches));
    Device* device = &devices[self->device];
    auto own = std::make_shared<Launch>();
    std::lock_guard lock(device->mutex);
    device->unfinished++, self->unfinished++;
    submit(batch.stream, [=, before = std::exchange(device->last, own), task = work(self, batch.calls)]() mutable {
        if (auto last = std::exchange(before, nullptr); last && !(last->finished && comes_after(last->moment))) {
            reject(INVALID_USAGE, "NCCL's work on device %d is not in one order", self->device);
        }
        if (fails && !self->error) self->fail(REMOTE_ERROR, "the stand-in cut the connection");
        if (!task()) return false;
        own->moment = now();
        own->finished = true;
        device->unfinished--, self->unfinished--;
        return true;
    });
}

int end_group() {
    if (--group.depth > 0 || group.batches.empty()) return SUCCESS;
    for (const auto& [device, batch] : std::exchange(group.batches, {})) {
        begin(batch.communicator, [device, batch] {
            if (is_locked(device)) return false;
            launch(batch);
            return true;
        });
    }
    return IN_PROGRESS;
}

// `from_pieces` and `to_pieces` say how many times `count` elements each buffer holds.
int enqueue(Call call, int from_pieces, int to_pieces, Communicator* self, Stream* stream) {
    const auto [count, kind, type, op, root] = call.header;
    Use use(call.name, self);
    TRY(use.code);
    TRY(check_ready(call.name, self));
    TRY(check_stream(call.name, stream));
    if (self->finalized) return reject(INVALID_USAGE, "%s: the communicator was finalized", call.name);
    if (!count || !size_of_type(type) || op < 0 || op > 3) {
        return reject(INVALID_ARGUMENT, "%s: bad count %zu, type %d or operation %d", call.name, count, type, op);
    }
    if (std::min(root, call.peer) < 0 || std::max(root, call.peer) >= self->size) {
        return reject(INVALID_ARGUMENT, "%s: there is no such member", call.name);
    }
    size_t bytes = count * size_of_type(type);
    call.from_bytes = from_pieces * bytes, call.to_bytes = to_pieces * bytes;
    if (from_pieces) TRY(check_buffer(call.name, call.from, call.from_bytes, self->device));
    if (to_pieces) TRY(check_buffer(call.name, call.to, call.to_bytes, self->device));
    if (!from_pieces) call.from = nullptr;
    if (!to_pieces) call.to = nullptr;
    bool overlap = call.from < call.to + call.to_bytes && call.to < call.from + call.from_bytes;
    size_t own = self->member * bytes;
    if (overlap && call.from + (from_pieces > 1 ? own : 0) != call.to + (to_pieces > 1 ? own : 0)) {
        return reject(INVALID_ARGUMENT, "%s: the buffers overlap, and not in place", call.name);
    }
    Batch& batch = group.batches.try_emplace(self->device, Batch{self, stream}).first->second;
    if (batch.communicator != self || batch.stream != stream) {
        return reject(INVALID_USAGE, "%s: a group spans communicators or streams of one device", call.name);
    }
    batch.calls.push_back(call);
    group.depth++;
    return end_group();
}

}  // namespace

void Communicator::fail(Status status, const std::string& why) {
    std::lock_guard lock(last_error_mutex);
    snprintf(last_error, sizeof last_error, "%s", why.c_str());
    error = status;
}

// How many communicators of this process have been neither destroyed nor aborted.
API int standinCommunicators() { return alive; }

// NCCL says which CUDA it was built for only in this text, which it prints.
__attribute__((used)) static const char BANNER[] = "NCCL version 2.28.9+cuda13.0";

API int ncclGetVersion(int* version) {
    *version = 22809;
    return SUCCESS;
}

API const char* ncclGetErrorString(int status) {
    return status == REMOTE_ERROR ? "remote process exited or there was a network error" : "refused by the stand-in";
}

API const char* ncclGetLastError(Communicator*) { return last_error; }

API int ncclGetUniqueId(UniqueId* id) {
    std::string pattern = std::filesystem::temp_directory_path() / "nccl-stand-in-XXXXXX";
    if (pattern.size() >= sizeof id->folder) return SYSTEM_ERROR;
    strncpy(id->folder, pattern.c_str(), sizeof id->folder);
    return mkdtemp(id->folder) ? SUCCESS : SYSTEM_ERROR;
}

API int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int member, Config* config) {
    TRY(check_current(__func__, current_device()));
    if (!config || config->size < sizeof(Config) || config->magic != 0xcafebeef || config->version < 21400 ||
        config->blocking != 0) {
        return reject(INVALID_ARGUMENT, "%s: the communicator would block, and could not be aborted", __func__);
    }
    if (group.depth || member < 0 || member >= size || id.folder[sizeof id.folder - 1]) {
        return reject(INVALID_ARGUMENT, "%s: a bad member or id, or inside a group", __func__);
    }
    check_no_collective(__func__, current_device());
    TRY(check_admitted(id.folder, current_device()));
    Communicator* self = *made = new Communicator;
    self->folder = id.folder, self->size = size, self->member = member, self->device = current_device();
    alive++;
    if (exists(seat(self, member))) return reject(INVALID_USAGE, "%s: member %d joined twice", __func__, member);
    if (!is_injected("init:" + std::to_string(member)) && !publish(seat(self, member), identity(self->device))) {
        self->fail(REMOTE_ERROR, "the maker of the id has gone");
    }
    return begin(self, [self] { return all_have_joined(self); });
}

API int ncclCommGetAsyncError(Communicator* self, int* status) {
    Use use(__func__, self);
    TRY(use.code);
    if (self->pending && self->pending()) self->pending = nullptr;
    *status = self->error ? self->error.load() : self->pending ? IN_PROGRESS : SUCCESS;
    return SUCCESS;
}

API int ncclCommFinalize(Communicator* self) {
    Use use(__func__, self);
    TRY(use.code);
    TRY(check_ready(__func__, self));
    if (std::exchange(self->finalized, true)) return reject(INVALID_ARGUMENT, "%s: called twice", __func__);
    if (self->unfinished) return reject(INVALID_USAGE, "%s: work is still under way", __func__);
    publish(seat(self, self->member) += ".finalized", {});
    return begin(self, [self] { return all_have_finalized(self); });
}

API int ncclCommDestroy(Communicator* self) {
    Use use(__func__, self);
    TRY(use.code);
    TRY(check_ready(__func__, self));
    if (!self->finalized) return reject(INVALID_USAGE, "%s: it would block, for lack of ncclCommFinalize", __func__);
    end(self);
    return SUCCESS;
}

// Like NCCL's, it waits for the communicator's work, even if that is queued behind other work.
API int ncclCommAbort(Communicator* self) {
    if (!self) return SUCCESS;
    Use use(__func__, self);
    TRY(use.code);
    self->aborted = true;
    while (self->unfinished) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    pass_lock(self->device);
    end(self);
    return SUCCESS;
}

API int ncclGroupStart() {
    group.depth++;
    return SUCCESS;
}

API int ncclGroupEnd() { return group.depth ? end_group() : reject(INVALID_USAGE, "%s: not in a group", __func__); }

API int ncclAllReduce(const char* from, char* to, size_t count, int type, int op, Communicator* self, Stream* stream) {
    return enqueue({__func__, {count, ALL_REDUCE, type, op, 0}, from, to, 0}, 1, 1, self, stream);
}

API int ncclReduceScatter(const char* from, char* to, size_t count, int type, int op, Communicator* self,
                          Stream* stream) {
    return enqueue({__func__, {count, REDUCE_SCATTER, type, op, 0}, from, to, 0}, self->size, 1, self, stream);
}

API int ncclReduce(const char* from, char* to, size_t count, int type, int op, int root, Communicator* self,
                   Stream* stream) {
    return enqueue({__func__, {count, REDUCE, type, op, root}, from, to, 0}, 1, root == self->member, self, stream);
}

API int ncclAllGather(const char* from, char* to, size_t count, int type, Communicator* self, Stream* stream) {
    return enqueue({__func__, {count, ALL_GATHER, type, 0, 0}, from, to, 0}, 1, self->size, self, stream);
}

API int ncclBroadcast(const char* from, char* to, size_t count, int type, int root, Communicator* self,
                      Stream* stream) {
    return enqueue({__func__, {count, BROADCAST, type, 0, root}, from, to, 0}, root == self->member, 1, self, stream);
}

API int ncclSend(const char* from, size_t count, int type, int peer, Communicator* self, Stream* stream) {
    return enqueue({__func__, {count, MESSAGE, type, 0, self->member}, from, nullptr, peer}, 1, 0, self, stream);
}

API int ncclRecv(char* to, size_t count, int type, int peer, Communicator* self, Stream* stream) {
    return enqueue({__func__, {count, MESSAGE, type, 0, peer}, nullptr, to, peer}, 0, 1, self, stream);
}

}  // namespace standin::nccl

bool standin::has_unfinished_collective(int device) { return nccl::devices[device].unfinished; }
