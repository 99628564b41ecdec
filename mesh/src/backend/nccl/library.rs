//! NCCL's functions and codes.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::LazyLock;

use shardwise_tensor::seam::raw::{Library, Stream};
use shardwise_tensor::{DType, Error, ErrorKind, Reduction, Result};

use super::plan::{Call, Kind};

pub(super) type Status = c_int;
pub(super) type Handle = *mut c_void;
type Pointer = *mut c_void;

pub(super) const SUCCESS: Status = 0;
const REMOTE_ERROR: Status = 6;
const IN_PROGRESS: Status = 7;

/// What the members of one communicator find each other by.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as it was in 2.14, which brought it. NCCL fills in the rest.
#[repr(C)]
pub(super) struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    /// Unset, for a version that reads the padding as its next field.
    cluster_size: c_int,
}

pub(super) const NON_BLOCKING: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafe_beef,
    version: 21_400,
    blocking: 0,
    cluster_size: c_int::MIN,
};

macro_rules! functions {
    ($($field:ident = $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        pub(super) struct Nccl {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Nccl {
            fn load(library: &Library) -> Result<Self> {
                // SAFETY: the types below are those of `nccl.h`.
                unsafe { Ok(Self { $($field: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    error_string = ncclGetErrorString(Status) -> *const c_char;
    last_error = ncclGetLastError(Handle) -> *const c_char;
    unique_id = ncclGetUniqueId(*mut UniqueId) -> Status;
    init = ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status;
    async_error = ncclCommGetAsyncError(Handle, *mut Status) -> Status;
    finalize = ncclCommFinalize(Handle) -> Status;
    destroy = ncclCommDestroy(Handle) -> Status;
    abort = ncclCommAbort(Handle) -> Status;
    group_start = ncclGroupStart() -> Status;
    group_end = ncclGroupEnd() -> Status;
    all_reduce = ncclAllReduce(Pointer, Pointer, usize, c_int, c_int, Handle, Pointer) -> Status;
    reduce_scatter =
        ncclReduceScatter(Pointer, Pointer, usize, c_int, c_int, Handle, Pointer) -> Status;
    reduce = ncclReduce(Pointer, Pointer, usize, c_int, c_int, c_int, Handle, Pointer) -> Status;
    all_gather = ncclAllGather(Pointer, Pointer, usize, c_int, Handle, Pointer) -> Status;
    broadcast = ncclBroadcast(Pointer, Pointer, usize, c_int, c_int, Handle, Pointer) -> Status;
    send = ncclSend(Pointer, usize, c_int, c_int, Handle, Pointer) -> Status;
    receive = ncclRecv(Pointer, usize, c_int, c_int, Handle, Pointer) -> Status;
}

impl Nccl {
    pub fn get() -> Result<&'static Self> {
        static NCCL: LazyLock<Result<Nccl>> = LazyLock::new(|| Nccl::load(Library::nccl()?));
        NCCL.as_ref().map_err(|error| Error::new(error.kind(), error.message()))
    }

    /// An id for one communicator. This process must live until that one is made.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes one id.
        self.check(unsafe { (self.unique_id)(&mut id) }).map(|_| id)
    }

    /// Whether the call has ended, or goes on in a thread of NCCL's.
    pub fn check(&self, status: Status) -> Result<bool> {
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both give a string that lasts, and the second ignores its communicator.
        let [words, details] = unsafe {
            [(self.error_string)(status), (self.last_error)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy().trim().to_owned())
        };
        let kind = if status == REMOTE_ERROR { ErrorKind::Network } else { ErrorKind::Backend };
        let gap = if details.is_empty() { "" } else { ": " };
        Err(Error::new(kind, format!("NCCL error {status} ({words}){gap}{details}")))
    }

    /// Makes one call of a group.
    ///
    /// # Safety
    /// The communicator must be alive. The buffers must be on its GPU, and last until the stream has
    /// passed them.
    pub unsafe fn call(&self, call: &Call, handle: Handle, stream: &Stream) -> Status {
        let stream = stream.as_ptr();
        let [from, to] = [call.from, call.to].map(with_exposed_provenance_mut);
        let (count, dtype) = (call.count, dtype_code(call.dtype));
        // SAFETY: as the caller promises.
        unsafe {
            match call.kind {
                Kind::AllReduce(op) => {
                    (self.all_reduce)(from, to, count, dtype, op_code(op), handle, stream)
                }
                Kind::ReduceScatter(op) => {
                    (self.reduce_scatter)(from, to, count, dtype, op_code(op), handle, stream)
                }
                Kind::Reduce(op, root) => (self.reduce)(
                    from,
                    to,
                    count,
                    dtype,
                    op_code(op),
                    root as c_int,
                    handle,
                    stream,
                ),
                Kind::AllGather => (self.all_gather)(from, to, count, dtype, handle, stream),
                Kind::Broadcast(root) => {
                    (self.broadcast)(from, to, count, dtype, root as c_int, handle, stream)
                }
                Kind::Send(peer) => (self.send)(from, count, dtype, peer as c_int, handle, stream),
                Kind::Receive(peer) => {
                    (self.receive)(to, count, dtype, peer as c_int, handle, stream)
                }
            }
        }
    }
}

fn dtype_code(dtype: DType) -> c_int {
    match dtype {
        DType::U8 | DType::Bool => 1,
        DType::I32 => 2,
        DType::U32 => 3,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::F64 => 8,
        DType::BF16 => 9,
        // NCCL refuses it by name, as it does any type that it lacks.
        _ => -1,
    }
}

fn op_code(op: Reduction) -> c_int {
    match op {
        Reduction::Sum => 0,
        Reduction::Product => 1,
        Reduction::Max => 2,
        Reduction::Min => 3,
    }
}
