//! Puts a rank's piece together from the stored pieces that overlap it. Only the blocks that hold
//! some of it are read, and each is checked before it is used.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use itertools::{Itertools, izip};
use shardwise_tensor::{Error, Result, Tensor};

use super::data::{self, damaged};
use super::index::{self, Index, Overlap, Piece, Runs, Stored};

pub(super) struct Reader<'a> {
    folder: &'a Path,
    index: &'a Index,
    /// The files whose headers have been checked.
    checked: HashSet<&'a str>,
    block: Vec<u8>,
}

impl<'a> Reader<'a> {
    pub fn new(folder: &'a Path, index: &'a Index) -> Self {
        Self { folder, index, checked: HashSet::new(), block: Vec::new() }
    }

    /// The elements of `stored` at the product of `wanted`.
    pub fn read(&mut self, stored: &'a Stored, wanted: &[Runs]) -> Result<Tensor> {
        let element = stored.dtype.size();
        Tensor::from_bytes(stored.dtype, &index::sizes(wanted), |bytes| {
            stored.pieces.iter().try_for_each(|piece| {
                let copied = self.copy(piece, wanted, element, bytes);
                copied.map_err(|cause| Error::io(self.folder.join(&piece.file), cause))
            })
        })
    }

    fn copy(
        &mut self,
        piece: &'a Piece,
        wanted: &[Runs],
        element: usize,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        let shared = izip!(&piece.runs, wanted).map(|(from, to)| index::overlaps(from, to));
        let shared = shared.collect_vec();
        if shared.iter().any(Vec::is_empty) {
            return Ok(());
        }
        let (from, to) = (index::sizes(&piece.runs), index::sizes(wanted));
        // Inner dims that both sides hold alike are copied along with the dim outside them.
        let cut = (0..shared.len()).rfind(|&dim| piece.runs[dim] != wanted[dim]);
        let bytes_within = |sizes: &[usize]| sizes.iter().product::<usize>() * element;
        let dims = shared.into_iter().enumerate().take(cut.map_or(0, |dim| dim + 1));
        let dims = dims.map(|(dim, shared)| Dim {
            shared,
            from: bytes_within(&from[dim + 1..]),
            to: bytes_within(&to[dim + 1..]),
        });

        let (file, length) = (self.open(&piece.file)?, bytes_within(&from));
        let mut blocks = Blocks { file, piece, length, block: &mut self.block, held: None };
        blocks.copy(&dims.collect_vec(), 0, bytes)
    }

    fn open(&mut self, name: &'a str) -> io::Result<File> {
        let header = self.checked.insert(name).then_some(&mut self.block);
        data::open(&self.folder.join(name), &self.index.files[name], header)
    }
}

/// What a stored piece and the wanted one share of a dim, and the bytes of one index in each.
struct Dim {
    shared: Vec<Overlap>,
    from: usize,
    to: usize,
}

/// A stored piece that is being read from start to end.
struct Blocks<'a> {
    file: File,
    piece: &'a Piece,
    length: usize,
    block: &'a mut Vec<u8>,
    /// Which block that is.
    held: Option<usize>,
}

impl Blocks<'_> {
    /// Copies what `dims` select of the bytes from `start` on.
    fn copy(&mut self, dims: &[Dim], start: usize, bytes: &mut [u8]) -> io::Result<()> {
        let Some((dim, inner)) = dims.split_first() else { return self.fill(start, bytes) };
        for &Overlap { from, to, length } in &dim.shared {
            let (start, bytes) =
                (start + from * dim.from, &mut bytes[to * dim.to..][..length * dim.to]);
            if inner.is_empty() {
                self.fill(start, bytes)?;
                continue;
            }
            for (at, bytes) in bytes.chunks_mut(dim.to).enumerate() {
                self.copy(inner, start + at * dim.from, bytes)?;
            }
        }
        Ok(())
    }

    fn fill(&mut self, mut start: usize, mut bytes: &mut [u8]) -> io::Result<()> {
        let size = self.piece.block_bytes;
        while !bytes.is_empty() {
            let block = &self.load(start / size)?[start % size..];
            let (now, later) = bytes.split_at_mut(block.len().min(bytes.len()));
            now.copy_from_slice(&block[..now.len()]);
            (start, bytes) = (start + now.len(), later);
        }
        Ok(())
    }

    fn load(&mut self, number: usize) -> io::Result<&[u8]> {
        if self.held != Some(number) {
            let start = number * self.piece.block_bytes;
            let offset = self.piece.offset + start as u64;
            self.block.resize(self.piece.block_bytes.min(self.length - start), 0);
            self.file.read_exact_at(self.block, offset)?;
            if crc32fast::hash(self.block) != self.piece.crc32[number] {
                return Err(damaged(format!(
                    "the checksum of the block at byte {offset} does not match"
                )));
            }
            self.held = Some(number);
        }
        Ok(self.block)
    }
}
