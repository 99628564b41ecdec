//! Device meshes, distributed tensors and tensor parallelism.
