// Stream capture and graphs. Only a thread's own capture of one stream is modelled, so events are refused in it,
// although the driver would take them for forks and joins.
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "standin.h"

namespace standin {
namespace {

struct Graph {
    int device;
    std::vector<Task> nodes{};
    std::vector<std::shared_ptr<void>> memory{};
    std::set<void*> unfreed{};
    bool is_spoiled = false;
};

// What a CUgraph and a CUgraphExec point to.
using Shared = std::shared_ptr<Graph>;

std::mutex mutex;
std::set<Stream*> in_capture;

thread_local Stream* own_stream;
thread_local Graph* own_graph;

int spoil(int code, const char* call, const char* why) {
    own_graph->is_spoiled = true;
    return reject(code, "%s: %s", call, why);
}

}  // namespace

Stream* captured_stream() { return own_stream; }

int forbid_in_capture(const char* call) {
    return own_stream ? spoil(CAPTURE_UNSUPPORTED, call, "is not permitted during a capture") : 0;
}

int check_capture(const char* call, Stream* stream) {
    if (stream == own_stream) {
        return own_graph->is_spoiled ? reject(CAPTURE_INVALIDATED, "%s: an error has spoiled the capture", call) : 0;
    }
    std::lock_guard lock(mutex);
    return in_capture.contains(stream) ? reject(CAPTURE_WRONG_THREAD, "%s: another thread is capturing", call) : 0;
}

void add_node(Task task) { own_graph->nodes.push_back(std::move(task)); }

void allocate_in_capture(void* memory, std::shared_ptr<void> keeper) {
    own_graph->unfreed.insert(memory);
    own_graph->memory.push_back(std::move(keeper));
}

int free_in_capture(void* memory) {
    return own_graph->unfreed.erase(memory) ? 0 : spoil(INVALID_VALUE, "cuMemFreeAsync", "the memory is not the graph's");
}

API int cuStreamBeginCapture_v2(Stream* stream, int mode) {
    constexpr int THREAD_LOCAL = 1;
    if (!strcmp(broken_kernel(), "capture")) return CAPTURE_UNSUPPORTED;
    TRY(check_stream(__func__, stream));
    if (own_stream) return reject(ILLEGAL_STATE, "%s: this thread is capturing already", __func__);
    // In the global mode, the other ranks' threads could not so much as wait.
    if (mode != THREAD_LOCAL) return reject(INVALID_VALUE, "%s: the mode is not thread-local", __func__);
    std::lock_guard lock(mutex);
    in_capture.insert(own_stream = stream);
    own_graph = new Graph{device_of(stream)};
    return 0;
}

API int cuStreamEndCapture(Stream* stream, Shared** graph) {
    *graph = nullptr;
    if (stream != own_stream) return reject(CAPTURE_WRONG_THREAD, "%s: this thread is not capturing it", __func__);
    Shared made(own_graph);
    own_stream = nullptr, own_graph = nullptr;
    std::lock_guard lock(mutex);
    in_capture.erase(stream);
    if (made->is_spoiled) return CAPTURE_INVALIDATED;
    // The driver would refuse the second launch.
    if (!made->unfreed.empty()) return reject(INVALID_VALUE, "%s: the graph does not free all its memory", __func__);
    *graph = new Shared(made);
    return 0;
}

API int cuGraphInstantiateWithFlags(Shared** instance, Shared* graph, unsigned long long flags) {
    TRY(check_current(__func__, (*graph)->device));
    if (flags) return reject(INVALID_VALUE, "%s: takes no flags", __func__);
    load(__func__);
    *instance = new Shared(*graph);
    return 0;
}

API int cuGraphUpload(Shared* instance, Stream* stream) {
    TRY(check_stream(__func__, stream));
    TRY(check_current(__func__, (*instance)->device));
    load(__func__);
    return 0;
}

API int cuGraphLaunch(Shared* instance, Stream* stream) {
    TRY(forbid_in_capture(__func__));
    TRY(check_stream(__func__, stream));
    TRY(check_current(__func__, (*instance)->device));
    if (!strcmp(broken_kernel(), "graph")) return 0;
    if (is_dry()) note_in_ledger("graph", {});
    // An instance may be destroyed while it runs.
    for (const Task& node : (*instance)->nodes) submit(stream, [graph = *instance, &node] { return node(); });
    return 0;
}

API int cuGraphDestroy(Shared* graph) { return delete graph, 0; }
API int cuGraphExecDestroy(Shared* instance) { return delete instance, 0; }

}  // namespace standin
