// What NCCL's calls do on a stream. It has NCCL's arithmetic: half precision is rounded at each step,
// and max and min drop NaN.
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstring>

#include "nccl.h"

namespace standin::nccl {
namespace {

struct BFloat16 {
    uint16_t bits;
    BFloat16() = default;
    BFloat16(float value) {
        uint32_t wide = std::bit_cast<uint32_t>(value);
        bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }
    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class T, class Wide>
void fold(char* into, const char* from, size_t count, int op) {
    for (size_t i = 0; i < count; i++) {
        T left, right;
        memcpy(&left, into + i * sizeof(T), sizeof(T));
        memcpy(&right, from + i * sizeof(T), sizeof(T));
        Wide a = left, b = right;
        bool keeps_a = b != b || (op == 2 ? a > b : a < b);
        T result = T(op == 0 ? Wide(a + b) : op == 1 ? Wide(a * b) : keeps_a ? a : b);
        memcpy(into + i * sizeof(T), &result, sizeof(T));
    }
}

struct Type {
    size_t size;
    void (*fold)(char*, const char*, size_t, int);
};

template <class T, class Wide = T>
constexpr Type type{sizeof(T), fold<T, Wide>};

// In the order of ncclDataType_t.
constexpr Type TYPES[] = {type<int8_t>,   type<uint8_t>,         type<int32_t>, type<uint32_t>, type<int64_t>,
                          type<uint64_t>, type<_Float16, float>, type<float>,   type<double>,   type<BFloat16, float>};

// One call, as a file to and a file from each of its peers. Each is a header, then any elements.
struct Exchange {
    struct Peer {
        int member;
        std::string sent, awaited, bytes{};
    };
    Call call;
    std::vector<Peer> peers{};
    size_t heard = 0;

    size_t bytes() const { return call.header.count * size_of_type(call.header.type); }

    std::string_view piece_for(int member) const {
        const Header& header = call.header;
        if (!call.from || (header.kind == REDUCE && member != header.root)) return {};
        return {call.from + (header.kind == REDUCE_SCATTER ? member * bytes() : 0), bytes()};
    }

    bool speak(Communicator& self) const {
        if (call.from && access(call.name, call.from, call.from_bytes, Access::Read)) return false;
        std::string_view header(reinterpret_cast<const char*>(&call.header), sizeof(Header));
        for (const Peer& peer : peers) {
            if (!publish(self.folder / peer.sent, header, piece_for(peer.member))) return false;
        }
        return true;
    }

    // Whether every peer has made the same call.
    bool listen(Communicator& self) {
        for (; heard < peers.size(); heard++) {
            Peer& peer = peers[heard];
            if (!collect(self.folder / peer.awaited, &peer.bytes)) return false;
            unlink((self.folder / peer.awaited).c_str());
            Header theirs;
            memcpy(&theirs, peer.bytes.data(), sizeof theirs);
            if (theirs != call.header) {
                self.fail(INVALID_USAGE, std::string(call.name) + " of " + std::to_string(call.header.count) +
                                             " elements does not match the call of member " +
                                             std::to_string(peer.member));
                return false;
            }
        }
        return true;
    }

    void deliver() const {
        // The input must have lasted until now.
        if (call.from && access(call.name, call.from, call.from_bytes, Access::Read)) return;
        if (!call.to || access(call.name, call.to, call.to_bytes, Access::Write)) return;
        const Header& header = call.header;
        for (const Peer& peer : peers) {
            const char* elements = peer.bytes.data() + sizeof(Header);
            if (header.kind <= REDUCE && peer.member > 0) {
                TYPES[header.type].fold(call.to, elements, header.count, header.op);
            } else if (peer.bytes.size() > sizeof(Header)) {
                memcpy(call.to + (header.kind == ALL_GATHER ? peer.member * bytes() : 0), elements, bytes());
            }
        }
    }
};

// Collectives are numbered apart from messages, and a message apart from its receiver's answer.
Exchange address(Communicator& self, const Call& call) {
    Exchange exchange{call};
    bool is_message = call.header.kind == MESSAGE;
    auto name = [&](const char* direction, const char* series, int from, int to) {
        std::string stem = series + std::to_string(from) + "-" + std::to_string(to) + "-";
        return stem + std::to_string(self.numbers[direction + stem]++);
    };
    const char* says = !is_message ? "collective" : call.from ? "message" : "answer";
    const char* hears = !is_message ? "collective" : call.from ? "answer" : "message";
    for (int peer = 0; peer < self.size; peer++) {
        if (is_message && peer != call.peer) continue;
        exchange.peers.push_back({peer, name("out", says, self.member, peer), name("in", hears, peer, self.member)});
    }
    return exchange;
}

}  // namespace

size_t size_of_type(int type) { return type >= 0 && type < int(std::size(TYPES)) ? TYPES[type].size : 0; }

Task work(Communicator* self, const std::vector<Call>& calls) {
    std::vector<Exchange> exchanges;
    for (const Call& call : calls) exchanges.push_back(address(*self, call));
    return [self, exchanges, spoken = size_t(0)]() mutable {
        if (!self->aborted) {
            if (self->error) return false;
            for (; spoken < exchanges.size(); spoken++) {
                if (exchanges[spoken].speak(*self)) continue;
                self->fail(REMOTE_ERROR, "a peer has gone");
                return false;
            }
            for (Exchange& exchange : exchanges) {
                if (!exchange.listen(*self)) return false;
            }
            for (const Exchange& exchange : exchanges) exchange.deliver();
        }
        return true;
    };
}

bool publish(const std::filesystem::path& path, std::string_view head, std::string_view rest) {
    std::string draft = path.string() + ".draft";
    FILE* file = fopen(draft.c_str(), "wbe");
    if (!file) return false;
    bool whole = true;
    for (std::string_view part : {head, rest}) whole &= part.empty() || fwrite(part.data(), part.size(), 1, file);
    return (fclose(file) == 0) & whole && rename(draft.c_str(), path.c_str()) == 0;
}

bool collect(const std::filesystem::path& path, std::string* bytes) {
    FILE* file = fopen(path.c_str(), "rbe");
    if (!file) return false;
    bytes->clear();
    char buffer[1 << 14];
    while (size_t count = fread(buffer, 1, sizeof buffer, file)) bytes->append(buffer, count);
    fclose(file);
    return true;
}

}  // namespace standin::nccl
