//! Reads one rank's piece of a stored tensor.
//!
//! The bytes come by `pread`, since mapped pages would count against every rank's memory. Beside
//! the piece itself, no more than a few chunks are held at any time, and what one file has of it
//! if it lies in several.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use itertools::Itertools;
use shardwise_tensor::{DType, Device, Error, Result, Tensor};

use super::entry::Entry;
use super::files::Block;

/// Bytes that are converted at a time: few enough to stay in the processor's cache.
const CHUNK: usize = 512 << 10;
/// A shorter gap is cheaper to read across than to skip, and the system reads whole pages anyway.
const PAGE: usize = 4 << 10;

/// The indices `held` of the parameter that `entry` stores.
pub(super) fn piece(
    entry: &Entry,
    held: &[Vec<Range<usize>>],
    transposed: bool,
    dtype: DType,
    device: Device,
) -> Result<Tensor> {
    let stored = entry.dtype()?;
    if let [whole] = &entry.blocks[..] {
        return of_block(whole, stored, held, transposed, dtype, device);
    }
    let mut piece =
        Tensor::empty(&held.iter().map(|runs| count(runs)).collect_vec(), dtype, device)?;
    for block in &entry.blocks {
        let (mut starts, mut within) = (Vec::new(), Vec::new());
        for (dim, runs) in held.iter().enumerate() {
            let dim = if transposed { held.len() - 1 - dim } else { dim };
            let (start, size) = (block.start[dim], block.shape[dim]);
            // Runs ascend, so what the block has of them lies in one stretch of the piece.
            starts.push(count(&clipped(runs, 0, start)));
            within.push(clipped(runs, start, size));
        }
        piece.write(&starts, &of_block(block, stored, &within, transposed, dtype, device)?)?;
    }
    Ok(piece)
}

/// What `runs` have of the `size` indices from `start` on, counted from there.
fn clipped(runs: &[Range<usize>], start: usize, size: usize) -> Vec<Range<usize>> {
    let clip = |index: usize| index.saturating_sub(start).min(size);
    runs.iter().map(|run| clip(run.start)..clip(run.end)).filter(|run| !run.is_empty()).collect()
}

fn of_block(
    block: &Block,
    stored: DType,
    held: &[Vec<Range<usize>>],
    transposed: bool,
    dtype: DType,
    device: Device,
) -> Result<Tensor> {
    let shape = held.iter().map(|runs| count(runs)).collect_vec();
    let numel = shape.iter().product();
    if numel == 0 {
        return Tensor::empty(&shape, dtype, device);
    }
    let mut held = held.to_vec();
    if transposed {
        held.reverse();
    }
    let mut stream = stream(block, &held, stored.size())?;
    let mut next = |shape: &[usize]| {
        Tensor::from_bytes(stored, shape, |bytes| {
            stream.fill(bytes).map_err(|error| Error::io(block.path(), error))
        })
    };
    if stored == dtype && !transposed && device == Device::Cpu {
        return next(&shape);
    }

    // Stored rows become the piece's columns. If nothing is transposed, each element is a row.
    let (width, rows) = if transposed { (shape[0], shape[1]) } else { (1, numel) };
    let step = (CHUNK / stored.size() / width).max(1);
    let mut piece = Tensor::empty(&[width, rows], dtype, device)?;
    for start in (0..rows).step_by(step) {
        let chunk = next(&[step.min(rows - start), width])?.to_device(device)?;
        piece.write(&[0, start], &chunk.to_dtype(dtype)?.transpose(0, 1)?)?;
    }
    piece.reshape(&shape)
}

fn count(runs: &[Range<usize>]) -> usize {
    runs.iter().map(Range::len).sum()
}

type Spans<'a> = Box<dyn Iterator<Item = Range<usize>> + 'a>;

/// The bytes of some spans of a block, one span after another.
struct Stream<'a> {
    file: File,
    /// Where the block starts in the file, and its length.
    offset: u64,
    length: usize,
    spans: Spans<'a>,
    current: Range<usize>,
    /// Whether the spans lie so close that they are read through `window`.
    dense: bool,
    window: Vec<u8>,
    window_start: usize,
}

fn stream<'a>(block: &Block, held: &'a [Vec<Range<usize>>], element: usize) -> Result<Stream<'a>> {
    let bytes_within = |dim: usize| block.shape[dim..].iter().product::<usize>() * element;
    let cut = (0..held.len()).rfind(|&dim| count(&held[dim]) < block.shape[dim]);
    // Each dim up to the last that is cut turns a span into those of its indices that are held.
    let mut spans: Spans = Box::new(std::iter::once(0..bytes_within(0)));
    for (dim, runs) in held.iter().enumerate().take(cut.map_or(0, |dim| dim + 1)) {
        let (outer, inner) = (bytes_within(dim), bytes_within(dim + 1));
        let starts = spans.flat_map(move |span| span.step_by(outer));
        spans = Box::new(starts.flat_map(move |start| {
            runs.iter().map(move |run| start + run.start * inner..start + run.end * inner)
        }));
    }
    let gap = |dim: usize| {
        (block.shape[dim] - count(&held[dim])) * bytes_within(dim + 1) / held[dim].len()
    };
    Ok(Stream {
        file: block.open()?,
        offset: block.offset,
        length: bytes_within(0),
        spans,
        current: 0..0,
        dense: cut.is_some_and(|dim| dim > 0 && gap(dim) < PAGE),
        window: Vec::new(),
        window_start: 0,
    })
}

impl Stream<'_> {
    fn fill(&mut self, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.current.is_empty() {
                self.current = self.spans.next().ok_or(io::ErrorKind::UnexpectedEof)?;
            }
            let (now, later) = bytes.split_at_mut(self.current.len().min(bytes.len()));
            self.read(self.current.start, now)?;
            self.current.start += now.len();
            bytes = later;
        }
        Ok(())
    }

    fn read(&mut self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        if !self.dense || bytes.len() > CHUNK {
            return self.file.read_exact_at(bytes, self.offset + start as u64);
        }
        if start + bytes.len() > self.window_start + self.window.len() {
            self.window_start = start;
            self.window.resize(CHUNK.min(self.length - start), 0);
            self.file.read_exact_at(&mut self.window, self.offset + start as u64)?;
        }
        bytes.copy_from_slice(&self.window[start - self.window_start..][..bytes.len()]);
        Ok(())
    }
}
