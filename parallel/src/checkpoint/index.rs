//! The index: a checkpoint's values, tensors and files. It comes from outside, so nothing else trusts
//! a number in it before [`Index::validate`] has passed, nor one in a piece before [`Stored::check_pieces`].

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};
use shardwise_tensor::{DType, Error, Result, Tensor, ensure, usage};

use super::folder;

pub(super) const NAME: &str = "checkpoint.index.json";
const FORMAT: &str = "shardwise-checkpoint";
const VERSION: u64 = 2;
const MAX_INDEX_BYTES: u64 = 1 << 31;
/// A reader holds one block in memory.
const MAX_BLOCK_BYTES: usize = 64 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Index {
    #[serde(flatten)]
    kind: Kind,
    pub values: BTreeMap<String, serde_json::Value>,
    pub files: BTreeMap<String, DataFile>,
    pub tensors: BTreeMap<String, Stored>,
}

/// What every version has.
#[derive(Clone, Serialize, Deserialize)]
struct Kind {
    format: String,
    version: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct DataFile {
    pub bytes: u64,
    /// All that comes before the first piece.
    pub header_bytes: u64,
    pub header_crc32: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stored {
    #[serde(with = "by_name")]
    pub dtype: DType,
    pub shape: Vec<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pieces: Vec<Piece>,
}

/// The elements at the product of `runs`, in row-major order.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Piece {
    pub runs: Vec<Runs>,
    /// A file's own list leaves it out.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub file: String,
    /// From the start of the file.
    pub offset: u64,
    pub block_bytes: usize,
    /// One for each block, so that a part of the piece can be read and checked alone.
    pub crc32: Vec<u32>,
}

/// Ascending ranges of one dim, each as `[start, end]`.
pub(super) type Runs = Vec<[usize; 2]>;

/// A generator, as a value.
#[derive(Serialize, Deserialize)]
pub(super) struct Position {
    pub seed: u64,
    pub stream: u64,
}

/// How the names start of the values that count a generator's draws for each rank's own pieces.
pub(super) fn own_streams(generator: &str) -> String {
    format!("{generator}.own_streams.")
}

impl Index {
    pub fn new() -> Self {
        let kind = Kind { format: FORMAT.into(), version: VERSION };
        Self { kind, values: BTreeMap::new(), files: BTreeMap::new(), tensors: BTreeMap::new() }
    }

    /// Whether it lists the pieces itself, as version 1 does. Later, each file lists its own.
    pub fn has_pieces(&self) -> bool {
        self.kind.version == 1
    }

    /// Its values, dtypes and shapes.
    pub fn outline(&self) -> Self {
        let tensors = self.tensors.iter().map(|(name, stored)| (name.clone(), stored.with([])));
        Self { values: self.values.clone(), tensors: tensors.collect(), ..Self::new() }
    }

    /// The valid index in `folder`, or `None` if there is no index.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = locate(folder)?;
        let parse = |text: Vec<u8>| {
            check_kind(&text)?;
            let first = text.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            let (seal, body) = text.split_at(first);
            ensure!(seal == seal_of(body).as_bytes(), "it is damaged: its checksum does not match");
            let index: Self = serde_json::from_slice(&text)
                .map_err(|cause| usage!("it is malformed: {cause}"))?;
            index.validate().map(|()| index)
        };
        read_text(&path)?.map(parse).transpose().map_err(|error| error.about(path.display()))
    }

    /// Refuses a file with the index's name that this version did not write.
    pub fn check_replaceable(folder: &Path) -> Result<()> {
        let path = locate(folder)?;
        read_text(&path)?.map_or(Ok(()), |text| check_kind(&text)).map_err(|error| {
            usage!("won't replace {}: {}; move it away first", path.display(), error.message())
        })
    }

    pub fn to_text(&self) -> Result<String> {
        let json = serde_json::to_string(self).map_err(|cause| usage!("{NAME}: {cause}"))?;
        // The first line takes over the opening brace.
        let body = format!("{}\n", &json[1..]);
        ensure!((body.len() as u64) < MAX_INDEX_BYTES - 64, "{NAME} would be larger than 2 GiB");
        Ok(seal_of(body.as_bytes()) + &body)
    }

    pub fn validate(&self) -> Result<()> {
        for (name, file) in &self.files {
            ensure!(folder::is_data_file(name), "{name:?} is not a data file within the folder");
            ensure!(
                file.header_bytes <= file.bytes,
                "the header of {name} is longer than the file"
            );
        }
        let validate = |(name, stored): (&String, &Stored)| {
            let checked = stored.check_shape().and_then(|()| match self.has_pieces() {
                true => stored.check_pieces(&self.files),
                false => Ok(()),
            });
            checked.map_err(|error| error.about(format_args!("{name:?}")))
        };
        self.tensors.iter().try_for_each(validate)
    }
}

impl Stored {
    /// The same tensor with just these pieces.
    pub fn with(&self, pieces: impl IntoIterator<Item = Piece>) -> Self {
        Self { dtype: self.dtype, shape: self.shape.clone(), pieces: pieces.into_iter().collect() }
    }

    fn check_shape(&self) -> Result<()> {
        let shape = &self.shape;
        let bytes = shape.iter().try_fold(self.dtype.size(), |n, &size| n.checked_mul(size.max(1)));
        ensure!(bytes.is_some() && shape.len() <= Tensor::MAX_DIMS, "{shape:?} is too large");
        Ok(())
    }

    /// Checks that its pieces lie within `files`, and cover each element once.
    pub fn check_pieces(&self, files: &BTreeMap<String, DataFile>) -> Result<()> {
        let shape = &self.shape;
        for piece in &self.pieces {
            let ascends = |(runs, &size): (&Runs, &usize)| {
                runs.last().is_some_and(|&[_, end]| end <= size)
                    && runs.iter().all(|[start, end]| start < end)
                    && runs.iter().flatten().is_sorted()
            };
            ensure!(
                piece.runs.len() == shape.len() && izip!(&piece.runs, shape).all(ascends),
                "{:?} is not a piece of {shape:?}",
                piece.runs
            );
            let (name, bytes) = (&piece.file, numel(&piece.runs) * self.dtype.size());
            let file = files.get(name).ok_or_else(|| usage!("{name:?} is not among the files"))?;
            let end = piece.offset.checked_add(bytes as u64);
            ensure!(
                end.is_some_and(|end| end <= file.bytes),
                "a piece lies beyond the end of {name}"
            );
            ensure!(
                (1..=MAX_BLOCK_BYTES).contains(&piece.block_bytes)
                    && piece.crc32.len() == bytes.div_ceil(piece.block_bytes),
                "the checksums don't fit its piece in {name}"
            );
        }
        check_tiling(shape, self.pieces.iter().map(|piece| &piece.runs[..]))
    }
}

/// Checks that each element of `shape` is in exactly one of `pieces`, none of which is empty.
pub(super) fn check_tiling<'a>(
    shape: &[usize],
    pieces: impl Iterator<Item = &'a [Runs]>,
) -> Result<()> {
    let pieces = pieces.sorted_by_key(|piece| rows(piece).start).collect_vec();
    for (at, &piece) in pieces.iter().enumerate() {
        for &other in pieces[at + 1..].iter().take_while(|next| rows(next).start < rows(piece).end)
        {
            ensure!(!meet(piece, other), "its pieces {piece:?} and {other:?} overlap");
        }
    }
    let (held, all): (usize, usize) = (pieces.into_iter().map(numel).sum(), shape.iter().product());
    ensure!(held == all, "its pieces hold {held} of its {all} elements");
    Ok(())
}

/// The span of dim 0 within which a piece lies. It must not be empty.
pub(super) fn rows(piece: &[Runs]) -> Range<usize> {
    piece.first().map_or(0..1, |runs| runs[0][0]..runs[runs.len() - 1][1])
}

/// Whether two pieces share an element.
pub(super) fn meet(one: &[Runs], other: &[Runs]) -> bool {
    izip!(one, other).all(|(mine, theirs)| !overlaps(mine, theirs).is_empty())
}

/// Indices that two lists of runs share, and where they start within each.
pub(super) struct Overlap {
    pub from: usize,
    pub to: usize,
    pub length: usize,
}

pub(super) fn overlaps(mut from: &[[usize; 2]], mut to: &[[usize; 2]]) -> Vec<Overlap> {
    let (mut found, mut before) = (Vec::new(), [0, 0]);
    while let (Some(&[a, a_end]), Some(&[b, b_end])) = (from.first(), to.first()) {
        let (start, end) = (a.max(b), a_end.min(b_end));
        if start < end {
            let (from, to) = (before[0] + (start - a), before[1] + (start - b));
            found.push(Overlap { from, to, length: end - start });
        }
        if a_end <= b_end {
            (from, before[0]) = (&from[1..], before[0] + (a_end - a));
        } else {
            (to, before[1]) = (&to[1..], before[1] + (b_end - b));
        }
    }
    found
}

pub(super) fn runs_of(held: &[Vec<Range<usize>>]) -> Vec<Runs> {
    held.iter().map(|runs| runs.iter().map(|run| [run.start, run.end]).collect()).collect()
}

pub(super) fn sizes(piece: &[Runs]) -> Vec<usize> {
    piece.iter().map(|runs| runs.iter().map(|[start, end]| end - start).sum()).collect()
}

pub(super) fn numel(piece: &[Runs]) -> usize {
    sizes(piece).iter().product()
}

/// The first line of an index whose other lines are `body`.
fn seal_of(body: &[u8]) -> String {
    format!("{{\"crc32\":{},\n", crc32fast::hash(body))
}

fn check_kind(text: &[u8]) -> Result<()> {
    let Kind { format, version } = serde_json::from_slice(text)
        .map_err(|cause| usage!("it is damaged, or no index of a checkpoint: {cause}"))?;
    ensure!(format == FORMAT, "its format is {format:?}, not {FORMAT:?}");
    ensure!(
        (1..=VERSION).contains(&version),
        "it has format version {version}, and this build reads 1 to {VERSION}"
    );
    Ok(())
}

fn read_text(path: &Path) -> Result<Option<Vec<u8>>> {
    let read = || {
        let (mut file, length) = folder::open(path)?;
        if length > MAX_INDEX_BYTES {
            return Err(io::Error::other("an index can't be larger than 2 GiB"));
        }
        let mut text = Vec::new();
        file.read_to_end(&mut text).map(|_| text)
    };
    match read() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some).map_err(|cause| Error::io(path, cause)),
    }
}

/// A dtype as its name.
pub(super) mod by_name {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};
    use shardwise_tensor::DType;

    pub fn serialize<S: Serializer>(dtype: &DType, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(dtype)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<DType, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}

/// Where the index belongs. A checkpoint that has lost it is damaged, and not absent.
fn locate(folder: &Path) -> Result<PathBuf> {
    let names = folder::listing(folder);
    ensure!(
        names.iter().any(|name| name == NAME || name == folder::FIRST_SAVE)
            || !names.iter().any(|name| folder::is_data_file(name)),
        "{} has a checkpoint's data files, but not its {NAME}; bring that back, or delete them to \
         start afresh",
        folder.display()
    );
    Ok(folder.join(NAME))
}
