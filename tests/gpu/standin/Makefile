# Run by ../stand-in in the build folder, where `source` links to this one.

CXXFLAGS := -std=c++20 -O1 -fPIC -fvisibility=hidden -Wall -Wextra -pthread
# Every library but NVRTC is one shared object under several names.
OBJECTS := $(patsubst source/%.cpp,%.o,$(filter-out source/nvrtc.cpp,$(wildcard source/*.cpp)))
HEADERS := source/prelude.h source/kernel.h source/ptx.h
NAMES := libcuda.so libcublas.so libnccl.so.2

all: $(NAMES) libnvrtc.so

$(NAMES): | libstandin.so
	ln -sf libstandin.so $@

libstandin.so: $(OBJECTS)
	g++ -shared -pthread -Wl,-z,nodelete $^ -o $@

# Cached kernels were built from these headers, so they go when the headers change.
libnvrtc.so: nvrtc.o $(HEADERS)
	rm -rf cache
	cp $(HEADERS) .
	g++ -shared $< -o $@

%.o: source/%.cpp source/Makefile
	g++ $(CXXFLAGS) -MMD -MP -c $< -o $@

-include $(wildcard *.d)
