// With STANDIN_LEDGER, nothing is computed: each launch and copy is only written down, so that a
// model of real size takes seconds. Memory is never touched, and what the host reads is zeros.
#include <cstdio>
#include <cstdlib>
#include <string>

#include "standin.h"

namespace standin {

bool is_dry() {
    static const bool dry = getenv("STANDIN_LEDGER");
    return dry;
}

void note_in_ledger(const char* name, const std::vector<size_t>& operands, uint64_t digest) {
    // What a graph does is listed at each of its launches, and is set off from what the host asks for.
    if (captured_stream()) {
        return add_node([=, node = std::string("  ") + name] { return note_in_ledger(node.c_str(), operands, digest), true; });
    }
    static FILE* ledger = fopen(getenv("STANDIN_LEDGER"), "a");
    std::string line = name + (' ' + std::to_string(digest));
    for (size_t bytes : operands) line += ' ' + std::to_string(bytes);
    if (!ledger || fprintf(ledger, "%s\n", line.c_str()) < 0 || fflush(ledger)) {
        reject(INVALID_VALUE, "cannot write to STANDIN_LEDGER");
    }
}

}  // namespace standin
