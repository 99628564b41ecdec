// What the parts of the stand-in for NCCL share.
//
//   nccl.cpp   communicators and their calls      nccl_work.cpp   what those calls do on a stream
//
// An id names a temporary folder, and members are threads or processes that leave each other files
// there. No call ends until its peers have made theirs, so an order that works only by the luck of
// buffering hangs here.
//
// STANDIN_NCCL_FAULT=init:M keeps member M of each communicator from ever joining it, and
// STANDIN_NCCL_FAULT=async:M:N makes its Nth launch on each fail as a broken network would.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "standin.h"

namespace standin::nccl {

enum Status : int {
    SUCCESS = 0,
    SYSTEM_ERROR = 2,
    INVALID_ARGUMENT = 4,
    INVALID_USAGE = 5,
    REMOTE_ERROR = 6,
    IN_PROGRESS = 7,
};

enum Kind : int { ALL_REDUCE, REDUCE_SCATTER, REDUCE, ALL_GATHER, BROADCAST, MESSAGE };

// What the members of a call must agree on. The root of a message is its sender.
struct Header {
    uint64_t count;
    Kind kind;
    int type, op, root;
    bool operator==(const Header&) const = default;
};

struct Call {
    const char* name;
    Header header;
    // Null where this member sends, or receives, nothing.
    const char* from;
    char* to;
    // The other end of a message.
    int peer;
    size_t from_bytes = 0, to_bytes = 0;
};

// What a ncclComm_t points to. Never freed, so that a use after its end can be told.
struct Communicator {
    std::filesystem::path folder;
    int size, member, device;

    // The rest of the last call, which each poll runs until it returns true.
    std::function<bool()> pending;
    bool finalized = false;
    int launches = 0;
    // How many files have been named so far, by the beginning of their names.
    std::map<std::string, int> numbers;

    std::atomic<int> error{SUCCESS}, unfinished{0};
    std::atomic<bool> in_use{false}, aborted{false}, ended{false};

    // Notes an asynchronous error. The work stays stuck until an abort, as NCCL's does.
    void fail(Status status, const std::string& why);
};

// The bytes of one element, or 0 if there is no such type.
size_t size_of_type(int type);

// The task that makes `calls` as one group.
Task work(Communicator* communicator, const std::vector<Call>& calls);

// Writes a file that appears whole or not at all, and says whether it could.
bool publish(const std::filesystem::path& path, std::string_view head, std::string_view rest = {});
// Reads a file, and says whether it was there.
bool collect(const std::filesystem::path& path, std::string* bytes);

}  // namespace standin::nccl
