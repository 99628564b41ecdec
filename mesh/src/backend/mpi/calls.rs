//! The few MPI functions that are used, with errors as values.
//!
//! MPI is initialised for one thread at a time. Every function here is reached through the one
//! [`Library`], or a [`Communicator`] that is kept beside it, under one lock.

use std::ffi::{CStr, c_char, c_int};
use std::{mem, ptr};

use mpi_sys as sys;
use shardwise_tensor::{Error, ErrorKind, Result, ensure};

/// Initialised MPI.
pub(super) struct Library {
    pub rank: usize,
    pub size: usize,
    /// The largest tag.
    pub last_tag: c_int,
    /// Whether we initialised it, and so must finalise it.
    ours: bool,
}

/// A private copy of the world, in which one launch's messages travel.
pub(super) struct Communicator(Box<sys::MPI_Comm>);

/// An operation under way. Dropping it does not stop it.
pub(super) struct Request(sys::MPI_Request);

// SAFETY: handles belong to no thread, and the lock keeps two threads from using them at once.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Send for Request {}

/// Calls an MPI function and checks its code.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

impl Library {
    /// Initialises MPI, unless the program has. It blocks until every process has come.
    pub fn new() -> Result<Self> {
        let (mut theirs, mut level, mut rank, mut size, mut found) = (0, 0, 0, 0, 0);
        let mut last_tag = ptr::null::<c_int>();
        // SAFETY: every pointer is to a live local, and null arguments are allowed. The attribute
        // is a pointer to an integer that MPI owns.
        unsafe {
            call!(MPI_Initialized(&mut theirs))?;
            let wanted =
                if theirs == 0 { sys::RSMPI_THREAD_SERIALIZED } else { sys::RSMPI_THREAD_MULTIPLE };
            if theirs == 0 {
                call!(MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), wanted, &mut level))?;
                call!(MPI_Comm_set_errhandler(sys::RSMPI_COMM_WORLD, sys::RSMPI_ERRORS_RETURN))?;
            }
            call!(MPI_Query_thread(&mut level))?;
            ensure!(
                level >= wanted,
                "MPI may be called from only some threads here; a program that initialises it \
                 must ask for MPI_THREAD_MULTIPLE"
            );
            let world = sys::RSMPI_COMM_WORLD;
            call!(MPI_Comm_rank(world, &mut rank))?;
            call!(MPI_Comm_size(world, &mut size))?;
            let key = sys::MPI_TAG_UB as c_int;
            call!(MPI_Comm_get_attr(world, key, (&raw mut last_tag).cast(), &mut found))?;
            let last_tag = if found == 0 { i16::MAX.into() } else { *last_tag };
            Ok(Self { rank: rank as usize, size: size as usize, last_tag, ours: theirs == 0 })
        }
    }

    /// Every process's `mine`. It blocks until every process has come.
    pub fn gather<const N: usize>(&mut self, mine: [u64; N]) -> Result<Vec<[u64; N]>> {
        let mut all = vec![[0; N]; self.size];
        let (from, to, count) = (mine.as_ptr().cast(), all.as_mut_ptr().cast(), N as c_int);
        // SAFETY: `all` has room for `N` numbers from each process.
        unsafe {
            let word = sys::RSMPI_UINT64_T;
            call!(MPI_Allgather(from, count, word, to, count, word, sys::RSMPI_COMM_WORLD))?;
        }
        Ok(all)
    }

    /// Starts making a communicator, which may be used, or dropped, once the request is done.
    pub fn duplicate_world(&mut self) -> Result<(Communicator, Request)> {
        // SAFETY: the handle is boxed, so it stays where MPI may later write it.
        unsafe {
            let (mut handle, mut request) = (Box::new(sys::RSMPI_COMM_NULL), Request::null());
            call!(MPI_Comm_idup(sys::RSMPI_COMM_WORLD, &mut *handle, &mut request.0))?;
            Ok((Communicator(handle), request))
        }
    }

    /// Ends MPI in good order. It blocks until every process has come.
    pub fn finalize(self) -> Result<()> {
        // SAFETY: nothing can call MPI once the library is gone.
        if self.ours { unsafe { call!(MPI_Finalize()) } } else { Ok(()) }
    }

    /// Ends every process of the job, with status 1.
    pub fn abort(self) -> Result<()> {
        // SAFETY: it takes no pointer.
        unsafe { call!(MPI_Abort(sys::RSMPI_COMM_WORLD, 1)) }
    }
}

impl Communicator {
    /// Starts sending `bytes`, of which there are fewer than 2^31, to rank `to`.
    ///
    /// # Safety
    /// The bytes must stay alive and unchanged until the request is done.
    pub unsafe fn send(&mut self, bytes: *const [u8], to: usize, tag: c_int) -> Result<Request> {
        let (start, count, mut request) = (bytes.cast(), count(bytes)?, Request::null());
        // SAFETY: the caller keeps the bytes.
        unsafe {
            let byte = sys::RSMPI_UINT8_T;
            call!(MPI_Isend(start, count, byte, to as c_int, tag, *self.0, &mut request.0))?;
        }
        Ok(request)
    }

    /// Starts receiving `bytes` from rank `from`.
    ///
    /// # Safety
    /// The bytes must stay alive and otherwise unused until the request is done.
    pub unsafe fn receive(&mut self, bytes: *mut [u8], from: usize, tag: c_int) -> Result<Request> {
        let (start, count, mut request) = (bytes.cast(), count(bytes)?, Request::null());
        // SAFETY: the caller keeps the bytes.
        unsafe {
            let byte = sys::RSMPI_UINT8_T;
            call!(MPI_Irecv(start, count, byte, from as c_int, tag, *self.0, &mut request.0))?;
        }
        Ok(request)
    }

    /// The sender and the length of a message with `tag` that nothing is receiving yet.
    pub fn probe(&mut self, tag: c_int) -> Result<Option<(usize, usize)>> {
        let (mut found, mut count) = (0, 0);
        // SAFETY: a status is plain data, and every pointer is to a live local.
        unsafe {
            let mut status: sys::MPI_Status = mem::zeroed();
            call!(MPI_Iprobe(sys::RSMPI_ANY_SOURCE, tag, *self.0, &mut found, &mut status))?;
            if found == 0 {
                return Ok(None);
            }
            call!(MPI_Get_count(&status, sys::RSMPI_UINT8_T, &mut count))?;
            Ok(Some((status.MPI_SOURCE as usize, count as usize)))
        }
    }

    /// Gives the communicator back, once every message in it has been received.
    pub fn free(mut self) -> Result<()> {
        // SAFETY: the handle is valid, and is not used again.
        unsafe { call!(MPI_Comm_free(&mut *self.0)) }
    }
}

impl Request {
    fn null() -> Self {
        // SAFETY: it is a constant.
        Self(unsafe { sys::RSMPI_REQUEST_NULL })
    }

    /// Lets MPI work, and says whether the operation is over. It may be asked again after that.
    pub fn is_done(&mut self) -> Result<bool> {
        let mut done = 0;
        // SAFETY: the handle is valid; MPI makes it null, which is valid too, when it frees it.
        unsafe { call!(MPI_Test(&mut self.0, &mut done, sys::RSMPI_STATUS_IGNORE))? };
        Ok(done != 0)
    }
}

fn count(bytes: *const [u8]) -> Result<c_int> {
    let too_long = |_| Error::new(ErrorKind::Backend, "a message is too long for MPI");
    c_int::try_from(bytes.len()).map_err(too_long)
}

fn check(function: &str, code: c_int) -> Result<()> {
    if code == sys::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut length) = ([0 as c_char; sys::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer is longer than any of MPI's texts, so its last byte stays zero.
    let text = unsafe {
        sys::MPI_Error_string(code, text.as_mut_ptr(), &mut length);
        CStr::from_ptr(text.as_ptr()).to_string_lossy()
    };
    Err(Error::new(ErrorKind::Backend, format!("{function} failed: {text}")))
}
