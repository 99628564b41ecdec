//! One stored tensor, which lies whole in one file or in blocks over several.

use std::iter::once;
use std::os::unix::fs::FileExt;
use std::path::Path;

use itertools::Itertools;
use safetensors::Dtype;
use shardwise_tensor::{DType, Device, Error, Result, ensure, usage};

use super::files::Block;
use super::read;

pub(crate) struct Entry {
    name: String,
    pub(crate) shape: Vec<usize>,
    dtype: Dtype,
    /// At least one. They cover the tensor, and don't overlap.
    pub(crate) blocks: Vec<Block>,
}

impl Entry {
    /// The tensor that `blocks`, of which there is at least one, make up.
    pub(crate) fn new(name: String, mut blocks: Vec<Block>) -> Result<Self> {
        // A rank that held nothing of a tensor may have saved that.
        if blocks.iter().any(|block| !block.shape.contains(&0)) {
            blocks.retain(|block| !block.shape.contains(&0));
        }
        blocks.sort_by(|a, b| a.start.cmp(&b.start));
        if let Some((a, b)) = blocks.iter().tuple_windows().find(|(a, b)| a.start == b.start) {
            let (first, second) = (a.path().display(), b.path().display());
            return Err(usage!("{name:?} is stored twice: in {first} and in {second}"));
        }
        let shape = grid_shape(&blocks).ok_or_else(|| {
            let file = blocks[0].path().display();
            usage!(
                "the parts of {name:?} in {file} and beside it don't fit together: a file is \
                 missing, or is from another save"
            )
        })?;
        Ok(Self { name, shape, dtype: blocks[0].dtype, blocks })
    }

    fn path(&self) -> &Path {
        self.blocks[0].path()
    }

    pub(crate) fn dtype(&self) -> Result<DType> {
        Ok(match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F64 => DType::F64,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::I64 => DType::I64,
            Dtype::I32 => DType::I32,
            Dtype::U32 => DType::U32,
            Dtype::U8 => DType::U8,
            Dtype::BOOL => DType::Bool,
            other => {
                return Err(usage!("{:?} is stored as {other}, which is unsupported", self.name));
            }
        })
    }

    pub(crate) fn is_like(&self, other: &Self) -> Result<bool> {
        const CHUNK: usize = 1 << 18;
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        if self.shape.contains(&0) {
            return Ok(true);
        }
        let (dtype, count) = (self.dtype()?, self.shape.first().copied().unwrap_or(1));
        let step = (CHUNK / self.shape.iter().skip(1).product::<usize>()).max(1);
        for start in (0..count).step_by(step) {
            let mut held = self.shape.iter().map(|&size| once(0..size).collect_vec()).collect_vec();
            held.iter_mut().take(1).for_each(|runs| runs[0] = start..count.min(start + step));
            let rows = |entry| read::piece(entry, &held, false, dtype, Device::Cpu);
            if rows(self)?.to_bytes()? != rows(other)?.to_bytes()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A checksum of it, or of some stretches if it is large, by which ranks that read different parts
    /// can tell that they have the same file.
    pub(crate) fn sample(&self) -> Result<u32> {
        const STRETCHES: u64 = 16;
        const STRETCH: u64 = 4096;
        let mut checksum = crc32fast::Hasher::new();
        let ends = [0, self.blocks.len() - 1].into_iter().dedup();
        for block in ends.map(|at| &self.blocks[at]) {
            let length = (block.shape.iter().product::<usize>() * block.dtype.bitsize() / 8) as u64;
            let (file, step) = (block.open()?, length.div_ceil(STRETCHES).max(STRETCH));
            for start in (0..length).step_by(step as usize) {
                let mut bytes = vec![0; STRETCH.min(length - start) as usize];
                let read = file.read_exact_at(&mut bytes, block.offset + start);
                read.map_err(|error| Error::io(block.path(), error))?;
                checksum.update(&bytes);
            }
        }
        Ok(checksum.finalize())
    }

    /// Refuses to be the source of a parameter that it doesn't fit.
    pub(crate) fn check(&self, shape: &[usize], dtype: DType, transposed: bool) -> Result<()> {
        let (name, stored, mut wanted) = (&self.name, self.dtype()?, shape.to_vec());
        if transposed {
            wanted.reverse();
        }
        ensure!(
            self.shape == wanted,
            "{name:?} in {} has shape {:?}, but the model needs {wanted:?}",
            self.path().display(),
            self.shape
        );
        ensure!(
            stored.is_float() == dtype.is_float(),
            "{name:?} is stored as {stored} and can't be read as {dtype}: quantized weights are \
             unsupported, and integers are read only as integers"
        );
        Ok(())
    }
}

/// The shape of the whole, if `blocks`, whose starts differ, have one dtype and fill a grid.
fn grid_shape(blocks: &[Block]) -> Option<Vec<usize>> {
    let (dtype, ndim) = (blocks[0].dtype, blocks[0].shape.len());
    if !blocks.iter().all(|b| (b.dtype, b.shape.len(), b.start.len()) == (dtype, ndim, ndim)) {
        return None;
    }
    let (mut shape, mut cells) = (Vec::new(), 1_usize);
    for dim in 0..ndim {
        let cuts = blocks.iter().map(|block| (block.start[dim], block.shape[dim]));
        let cuts = cuts.sorted().dedup().collect_vec();
        let follow = |end: usize, &(start, size): &(usize, usize)| {
            end.checked_add(size).filter(|_| start == end)
        };
        shape.push(cuts.iter().try_fold(0, follow)?);
        cells = cells.checked_mul(cuts.len())?;
    }
    (cells == blocks.len()).then_some(shape)
}
