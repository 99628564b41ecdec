//! Memory that is given, lent and wrapped: it stays where it is, and is freed once.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ndarray::{Array, Axis, s};
use shardwise_tensor::context::Rank;
use shardwise_tensor::seam::raw;
use shardwise_tensor::*;

use crate::oracle::*;

on_each_device!(
    wrapped_memory_is_never_written_and_its_owner_is_dropped_once,
    wrapped_elements_may_overlap,
    dlpack_carries_every_dtype_and_stride_in_place,
    lent_memory_is_never_written_and_is_freed_with_the_loan,
);

thread_local! {
    /// An address with the size of its allocation, and how often this thread has freed that.
    static WATCHED: Cell<([usize; 2], usize)> = const { Cell::new(([0; 2], 0)) };
}

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        let (watched, frees) = WATCHED.get();
        WATCHED.set((watched, frees + usize::from(watched == [address.addr(), layout.size()])));
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(address, layout) }
    }
}

/// The numbers below `len`, with room to spare, and their address. `frees` counts for them.
fn watched(len: usize) -> (Vec<i32>, *const i32) {
    let mut values = Vec::with_capacity(len + 1013);
    values.extend(0..len as i32);
    let start = values.as_ptr();
    WATCHED.set(([start.addr(), 4 * values.capacity()], 0));
    (values, start)
}

fn frees() -> usize {
    WATCHED.get().1
}

/// Counts its drops.
struct Owner<T>(T, Arc<AtomicUsize>);

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        self.1.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_vec_is_taken_over_counted_written_in_place_and_freed_once() -> Result<()> {
    let rank = Rank::new();
    for len in [2, 100_000] {
        let (values, start) = watched(len);
        let mut x = rank.context().enter(|| Tensor::from_vec(values, &[len]))?;
        assert_eq!(rank.memory().live(), 4 * len);
        x.write(&[0], &Tensor::from_slice(&[7], &[1])?)?;
        let view = x.narrow(0, 0, 2)?;
        drop(x);
        assert_eq!(view.as_ndarray::<i32>()?.as_ptr(), start);
        assert_eq!((view.to_vec::<i32>()?, frees()), (vec![7, 1], 0));
        drop(view);
        assert_eq!((frees(), rank.memory().live()), (1, 0));
    }
    assert_refused(Tensor::from_vec(watched(3).0, &[2]), "needs 2 values");
    assert_eq!(frees(), 1);
    Ok(())
}

#[test]
fn an_array_is_taken_over_with_its_offset_and_strides() -> Result<()> {
    let whole = || Array::from_shape_vec((4, 6), watched(24).0).unwrap();
    let array = whole().slice_move(s![1.., 1..;2]).reversed_axes();
    let (start, copy) = (array.as_ptr(), array.to_owned().into_dyn());
    let x = Tensor::try_from(array)?;
    let view = x.as_ndarray::<i32>()?;
    assert_eq!((view.as_ptr(), view.strides(), frees()), (start, &[2, 6][..], 0));
    assert_eq!(view, copy);
    assert_eq!(x.unary(Unary::Neg)?.to_ndarray::<i32>()?, -copy);
    drop(x);
    assert_eq!(frees(), 1);

    let mut backwards = whole().slice_move(s![..2, ..2]);
    backwards.invert_axis(Axis(1));
    assert_eq!((Tensor::try_from(backwards)?.to_vec::<i32>()?, frees()), (vec![1, 0, 7, 6], 1));
    assert_eq!(Tensor::try_from(whole().slice_move(s![2..2, ..;-1]))?.shape(), [0, 6]);
    Ok(())
}

#[test]
fn a_view_shows_any_strides_and_refuses_what_it_cannot_show() -> Result<()> {
    let x = Tensor::from_vec(vec![1_u8, 2], &[2, 1])?;
    assert_eq!(x.expand(&[2, 3])?.as_ndarray::<u8>()?.sum(), 9);
    assert_eq!(x.narrow(0, 1, 0)?.as_ndarray::<u8>()?.shape(), [0, 1]);
    assert_refused(x.as_ndarray::<f32>(), "cast it first");
    assert_refused(x.to_device(Device::Meta)?.as_ndarray::<u8>(), "not in host memory");
    let flags = Tensor::from_bytes(DType::Bool, &[2], |bytes| {
        bytes.copy_from_slice(&[0, 200]);
        Ok(())
    })?;
    assert_refused(flags.as_ndarray::<bool>(), "bytes other than 0 and 1");
    let cleaned = flags.binary_scalar(Binary::Ne, false.into())?;
    assert_eq!(cleaned.as_ndarray::<bool>()?.as_slice(), Some(&[false, true][..]));
    Ok(())
}

/// The stream of `device`, as another library would name it.
fn stream(device: Device) -> Result<Option<isize>> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(ordinal) => Ok(Some(raw::Gpu::get(ordinal)?.stream().as_ptr() as isize)),
        _ => Ok(None),
    }
}

/// Waits for `drops` to be counted, which on a GPU may happen on another thread, and gives the count.
fn when_dropped(drops: &Arc<AtomicUsize>, device: Device) -> usize {
    while device != Device::Cpu && drops.load(SeqCst) == 0 {
        std::thread::yield_now();
    }
    drops.load(SeqCst)
}

fn wrapped_memory_is_never_written_and_its_owner_is_dropped_once(device: Device) -> Result<()> {
    let (theirs, drops) = (vector(&[1., 2., 3., 4.], DType::F32, device)?, Arc::default());
    let start = raw::as_ptr(&theirs)?;
    let parts = RawParts::new(start, DType::F32, &[2, 2]).device(device).stream(stream(device)?);
    // SAFETY: the owner keeps these four values, and nothing writes to a tensor that has two holders.
    let x = unsafe { Tensor::from_raw_parts(parts, Owner(theirs.clone(), Arc::clone(&drops)))? };
    assert_eq!(raw::as_ptr(&x)?, start);
    assert_eq!(x.matmul(&x, DType::F32)?.to_vec::<f32>()?, [7., 10., 15., 22.]);

    let (mut row, for_a_peer) = (x.narrow(0, 1, 1)?, raw::lend(&x));
    drop(x);
    row.write(&[0, 0], &vector(&[9.], DType::F32, device)?.reshape(&[1, 1])?)?;
    assert_eq!((row.to_vec::<f32>()?, drops.load(SeqCst)), (vec![9., 4.], 0));
    // Even its only holder writes to a copy.
    let mut last = for_a_peer;
    assert_ne!(raw::as_mut_ptr(&mut last)?.cast_const(), start);
    assert_eq!(theirs.to_vec::<f32>()?, [1., 2., 3., 4.]);
    assert_eq!(when_dropped(&drops, device), 1);
    Ok(())
}

/// No view of ours has such strides, but PyTorch's `unfold` does.
fn wrapped_elements_may_overlap(device: Device) -> Result<()> {
    let mut inputs = Inputs::new(device);
    for (dtype, strides) in [(DType::F32, [1, 1]), (DType::F64, [2, 1]), (DType::BF16, [1, 8])] {
        let theirs = inputs.dense(&[400], dtype)?;
        let parts = RawParts::new(raw::as_ptr(&theirs)?, dtype, &[40, 40]).strides(&strides);
        // SAFETY: the owner has more than the 352 elements that these strides reach, and is not written.
        let x = unsafe {
            Tensor::from_raw_parts(parts.device(device).stream(stream(device)?), theirs.clone())?
        };
        let values = array(&theirs);
        let at = |(row, column)| values[[row * strides[0] + column * strides[1]]];
        let wanted = Array::from_shape_fn((40, 40), at);
        assert_close(&x.binary(Binary::Add, &x)?, &(&wanted * 2.0), 1.0);
        assert_close(&x.reshape(&[1600])?, &wanted.flatten(), 0.0);
        assert_close(&x.matmul(&x, dtype.accumulator())?, &wanted.dot(&wanted), 200.0);
    }
    Ok(())
}

#[test]
fn raw_parts_that_no_tensor_can_have_are_refused_and_their_owner_dropped() {
    let values = [0_f32; 4];
    let (start, drops) = (values.as_ptr(), Arc::<AtomicUsize>::default());
    let pair = RawParts::new(start, DType::F32, &[2]);
    let cases = [
        (RawParts::new(null::<f32>(), DType::F32, &[2]), "is null"),
        (RawParts::new(start.wrapping_byte_add(1), DType::F32, &[2]), "not aligned"),
        (RawParts::new(start, DType::F32, &[usize::MAX, 2]), "too large"),
        (pair.strides(&[1, 1]), "cannot have the strides"),
        (pair.strides(&[usize::MAX / 2]), "cannot be addressed"),
        (pair.device(Device::Meta), "no memory"),
        (pair.stream(Some(1)), "host memory has no streams"),
        (pair.device(Device::Cuda(0)).stream(Some(0)), "names no CUDA stream"),
        (pair.device(Device::Cuda(0)).stream(Some(-2)), "names no CUDA stream"),
    ];
    for (earlier, (parts, words)) in cases.into_iter().enumerate() {
        // SAFETY: no tensor comes of it.
        assert_refused(unsafe { Tensor::from_raw_parts(parts, Owner((), drops.clone())) }, words);
        assert_eq!(drops.load(SeqCst), earlier + 1);
    }
}

/// `DLManagedTensorVersioned`, as another library would declare it.
#[repr(C)]
struct Managed {
    major: u32,
    minor: u32,
    context: *const AtomicUsize,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    data: *const c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

fn dlpack_carries_every_dtype_and_stride_in_place(device: Device) -> Result<()> {
    let (mut inputs, stream) = (Inputs::new(device), stream(device)?);
    let first =
        |x: &Tensor| raw::as_ptr(&(0..x.ndim()).try_fold(x.clone(), |x, dim| x.narrow(dim, 0, 1))?);
    for &dtype in DType::ALL {
        for shape in [&[][..], &[0, 3], &[3, 1, 50]] {
            let x = inputs.any(shape, dtype)?.expand(&[&[2], shape].concat())?;
            // SAFETY: nothing writes, and the stream is the library's own.
            let back = unsafe {
                let raw = x.to_dlpack(stream)?.into_raw();
                let seen = &*raw.cast::<Managed>();
                assert_eq!((seen.major, seen.flags, seen.data.is_null()), (1, 1, x.numel() == 0));
                assert_eq!(seen.device_type, if device == Device::Cpu { 1 } else { 2 });
                Tensor::from_dlpack(DlPack::from_raw(raw)?, stream)?
            };
            assert_eq!((back.dtype(), back.device(), array(&back)), (dtype, device, array(&x)));
            assert!(x.numel() == 0 || first(&back)? == first(&x)?);
        }
    }
    Ok(())
}

fn lent_memory_is_never_written_and_is_freed_with_the_loan(device: Device) -> Result<()> {
    let (rank, stream) = (Rank::new(), stream(device)?);
    let mut x = rank.context().enter(|| Tensor::full(&[100], 1, DType::F32, device))?;
    // SAFETY: nothing writes, and the stream is the library's own.
    let [unused, used] = unsafe { [x.to_dlpack(stream)?, x.to_dlpack(stream)?] };
    x.write(&[0], &vector(&[9.], DType::F32, device)?)?;
    drop(x);
    // SAFETY: as above.
    assert_eq!(unsafe { Tensor::from_dlpack(used, stream)? }.to_vec::<f32>()?, [1.; 100]);
    assert_eq!(rank.memory().live(), 400);
    drop(unused);
    while device != Device::Cpu && rank.memory().live() > 0 {
        std::thread::yield_now();
    }
    assert_eq!(rank.memory().live(), 0);
    Ok(())
}

#[test]
fn a_producers_deleter_is_called_once_whether_its_tensor_is_taken_or_refused() -> Result<()> {
    unsafe extern "C" fn count(managed: *mut Managed) {
        // SAFETY: the context is the counter, which outlives the tensor.
        unsafe { (*(*managed).context).fetch_add(1, SeqCst) };
    }
    let (values, deletions) = ([0, 1, 2, 3, 4_i32], AtomicUsize::new(0));
    let import = |change: fn(&mut Managed)| {
        let mut managed = Managed {
            major: 1,
            minor: 9,
            context: &deletions,
            deleter: Some(count),
            flags: 0,
            data: values.as_ptr().cast(),
            device_type: 1,
            device_id: 0,
            ndim: 2,
            code: 0,
            bits: 32,
            lanes: 1,
            shape: [2, 2].as_ptr(),
            strides: null(),
            byte_offset: 4,
        };
        change(&mut managed);
        // SAFETY: all that it points to outlives the tensor, which is dropped here.
        let read = unsafe {
            Tensor::from_dlpack(DlPack::from_raw((&raw mut managed).cast())?, None)
                .and_then(|x| x.to_vec::<i32>())
        };
        assert_eq!(deletions.swap(0, SeqCst), usize::from(managed.deleter.is_some()));
        read
    };
    assert_eq!(import(|_| ())?, [1, 2, 3, 4]);
    assert_eq!(import(|it| it.strides = [1, 2].as_ptr())?, [1, 3, 2, 4]);
    assert_eq!(import(|it| (it.device_type, it.deleter) = (3, None))?, [1, 2, 3, 4]);
    assert_eq!(import(|it| (it.ndim, it.shape) = (0, null()))?, [1]);
    assert_refused(import(|it| it.major = 2), "DLPack 2.9");
    assert_refused(import(|it| it.device_type = 10), "of type 10 is unsupported");
    assert_refused(import(|it| it.bits = 16), "16 bits");
    assert_refused(import(|it| it.lanes = 4), "4 lanes");
    assert_refused(import(|it| it.ndim = -1), "not -1");
    assert_refused(import(|it| it.shape = null()), "no shape");
    assert_refused(import(|it| it.shape = [2, -2].as_ptr()), "negative size");
    assert_refused(import(|it| it.strides = [2, -1].as_ptr()), "run backwards");
    assert_refused(import(|it| it.data = null()), "is null");
    // SAFETY: null is allowed.
    assert_refused(unsafe { DlPack::from_raw(null_mut()) }, "is null");
    Ok(())
}
