// What a compiled kernel and the stand-in's driver know of each other. It includes nothing, so that
// kernels see no more than they do under NVRTC.
#pragma once

namespace standin {

constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned MAX_REGIONS = 520;

struct Index {
    unsigned x, y, z;
};

// Memory that the running kernel may touch.
struct Region {
    unsigned long begin, bytes;
    bool read, written;
};

// The first regions. The buffers follow, in the order of their addresses.
enum { STACKS, IMAGE, SHARED, BUFFERS };

enum class Barrier { Block, Warp };

// A module's state, which it exports as `standin_state`. It runs one kernel at a time.
struct State {
    Index thread, block, block_size, grid_size;
    // The module's own image, which holds its constants and `__shared__` variables.
    const char *image_begin, *image_end;
    // The block's dynamic shared memory.
    unsigned char* shared;
    unsigned region_count;
    Region regions[MAX_REGIONS];
    // Suspends the calling thread until the others of its block or warp arrive.
    void (*wait)(State*, Barrier);
    // These end the kernel.
    void (*fault)(State*, unsigned long address, unsigned long bytes);
    void (*misuse)(const char* what);
};

// What a module exports as `standin_kernel_NAME`.
struct Kernel {
    void (*run)(const char* arguments);
    unsigned long argument_bytes;
    // From its launch bounds.
    unsigned most_threads;
};

// What a "CUBIN" starts with. A shared object of `bytes` follows.
struct Image {
    static constexpr unsigned long MAGIC = 0x6e692d646e617473;
    unsigned long magic, bytes;
};

}  // namespace standin
