//! JSON objects that follow one another in a file of any size.
//!
//! They are usually one to a line. They may also span lines, or make up a list.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytes;
use itertools::Itertools;
use serde::de::{DeserializeOwned, IgnoredAny};
use shardwise_tensor::{Error, Result, ensure, usage};

const MAX_RECORD: usize = 16 << 20;
/// How much is read at once.
const CHUNK: usize = 1 << 20;
/// The index has one entry for this many bytes, so it takes under 1% of the file's size.
const BLOCK: u64 = 8 << 10;

/// A file that can be read at any place.
pub(super) struct Input {
    pub path: PathBuf,
    file: File,
}

/// A record's bytes, and where it starts.
pub(super) struct Raw<'a> {
    pub bytes: &'a [u8],
    pub line: usize,
    offset: u64,
}

impl Input {
    /// What comes through a pipe is kept in a temporary file.
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::open(path)?;
            if file.metadata()?.is_file() { Ok(file) } else { spooled(file) }
        };
        Ok(Self { path: path.to_owned(), file: open().map_err(|cause| Error::io(path, cause))? })
    }

    /// Up to `length` bytes from `offset` on.
    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let read = || {
            let left = self.file.metadata()?.len().saturating_sub(offset);
            let mut bytes = vec![0; left.min(length as u64) as usize];
            self.file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        read().map_err(|cause| Error::io(&self.path, cause))
    }

    /// The same text in UTF-8, if its byte order mark names another encoding.
    pub fn in_utf8(self) -> Result<Self> {
        if Encoding::for_bom(&self.read(0, 3)?).is_none_or(|(encoding, _)| encoding == UTF_8) {
            return Ok(self);
        }
        let decoded =
            (&self.file).rewind().and_then(|()| spooled(DecodeReaderBytes::new(&self.file)));
        Ok(Self { file: decoded.map_err(|cause| Error::io(&self.path, cause))?, ..self })
    }

    /// Gives `each` all records, some at a time.
    pub fn scan(&self, mut each: impl FnMut(&[Raw]) -> Result<()>) -> Result<()> {
        let (mut offset, mut lines, mut wanted) = (0, Lines::default(), CHUNK);
        loop {
            let bytes = self.read(offset, wanted)?;
            ensure!(
                offset > 0 || !bytes.contains(&0),
                "{} is binary, or UTF-16 without a byte order mark; save it as UTF-8",
                self.path.display()
            );
            let (mut records, mut used, is_last) = (Vec::new(), 0, bytes.len() < wanted);
            let mut fault = None;
            while let Some((start, end)) = next_record(&bytes, used) {
                lines.count(&bytes[used..start]);
                used = start;
                match end {
                    Ok(end) => {
                        records.push(Raw {
                            bytes: &bytes[start..end],
                            line: lines.now(),
                            offset: offset + start as u64,
                        });
                        lines.count(&bytes[start..end]);
                        used = end;
                    }
                    // It may go on in the next chunk, even if that starts within a number or an escape.
                    Err(_) if !is_last && (start > 0 || wanted < MAX_RECORD) => break,
                    Err(cause) if cause.is_eof() && !is_last => {
                        fault = Some(usage!("the record is longer than {} MiB", MAX_RECORD >> 20));
                        break;
                    }
                    Err(cause) => {
                        fault = Some(malformed(&cause).about("not JSON"));
                        break;
                    }
                }
            }
            each(&records)?;
            if let Some(fault) = fault {
                return Err(self.at_line(lines.now(), fault));
            }
            if is_last {
                return Ok(());
            }
            if next_record(&bytes, used).is_none() {
                lines.count(&bytes[used..]);
                used = bytes.len();
            }
            (offset, wanted) = (offset + used as u64, if used == 0 { wanted * 2 } else { CHUNK });
        }
    }

    pub fn at_line(&self, line: usize, error: Error) -> Error {
        error.about(format_args!("{}, line {line}", self.path.display()))
    }
}

fn spooled(mut from: impl Read) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut from, &mut file).map(|_| file)
}

/// Where the first record from `from` on starts, and where it ends.
pub(super) fn next_record(bytes: &[u8], from: usize) -> Option<(usize, serde_json::Result<usize>)> {
    // Files that were joined may have a byte order mark between two records.
    let is_between = |byte: &u8| byte.is_ascii_whitespace() || b"[,]\xef\xbb\xbf".contains(byte);
    let start = from + bytes[from..].iter().position(|byte| !is_between(byte))?;
    let mut values =
        serde_json::Deserializer::from_slice(&bytes[start..]).into_iter::<IgnoredAny>();
    Some((start, values.next()?.map(|_| start + values.byte_offset())))
}

pub(super) fn parse<T: DeserializeOwned>(record: &[u8]) -> Result<T> {
    let text =
        str::from_utf8(record).map_err(|_| usage!("not UTF-8 text; save the file as UTF-8"))?;
    ensure!(text.starts_with('{'), "a record is a JSON object, such as {{\"messages\": [..]}}");
    serde_json::from_str(text).map_err(|cause| malformed(&cause))
}

/// The error without its place, which is not the place in the file.
fn malformed(cause: &serde_json::Error) -> Error {
    let text = cause.to_string();
    usage!("{}", text.rsplit_once(" at line ").map_or(&text[..], |(what, _)| what))
}

/// Counts line ends of any kind.
#[derive(Default)]
struct Lines([usize; 2]);

impl Lines {
    fn count(&mut self, bytes: &[u8]) {
        for (count, end) in self.0.iter_mut().zip(b"\n\r") {
            *count += bytes.iter().filter(|&byte| byte == end).count();
        }
    }

    fn now(&self) -> usize {
        1 + self.0[0].max(self.0[1])
    }
}

/// Where the records of a file lie.
#[derive(Default)]
pub(super) struct Index {
    blocks: Vec<Block>,
    pub count: usize,
    /// Where the last record ends, and the checksum of all.
    end: (u64, u32),
}

/// Some records in a row.
struct Block {
    first: usize,
    offset: u64,
    line: usize,
    /// Of all records before it.
    checksum: u32,
}

/// A block with its bytes, and where in those each record lies.
type Contents<'a> = (&'a Block, Vec<u8>, Vec<Range<usize>>);

impl Index {
    pub fn add(&mut self, &Raw { bytes, line, offset }: &Raw) {
        if self.blocks.last().is_none_or(|block| offset - block.offset >= BLOCK) {
            self.blocks.push(Block { first: self.count, offset, line, checksum: self.end.1 });
        }
        (self.count, self.end) =
            (self.count + 1, (offset + bytes.len() as u64, continued(self.end.1, [bytes])));
    }

    /// What `then` makes of the record at `index`.
    pub fn with_record<T>(
        &self,
        input: &Input,
        index: usize,
        then: impl FnOnce(&[u8]) -> Result<T>,
    ) -> Result<T> {
        let (block, bytes, records) = self.block_of(input, index)?;
        let record = records[index - block.first].clone();
        then(&bytes[record.clone()]).map_err(|error| {
            let mut lines = Lines::default();
            lines.count(&bytes[..record.start]);
            input.at_line(block.line + lines.now() - 1, error)
        })
    }

    /// That of the first `count` records.
    pub fn checksum(&self, input: &Input, count: usize) -> Result<u32> {
        if count == self.count {
            return Ok(self.end.1);
        }
        let (block, bytes, records) = self.block_of(input, count)?;
        Ok(continued(
            block.checksum,
            records[..count - block.first].iter().map(|at| &bytes[at.clone()]),
        ))
    }

    fn block_of(&self, input: &Input, index: usize) -> Result<Contents<'_>> {
        let name = input.path.display();
        ensure!(index < self.count, "{name} has {} records, so none is at {index}", self.count);
        let next = self.blocks.partition_point(|block| block.first <= index);
        let block = &self.blocks[next - 1];
        let (end, checksum) =
            self.blocks.get(next).map_or(self.end, |next| (next.offset, next.checksum));
        let bytes = input.read(block.offset, (end - block.offset) as usize)?;
        let after =
            |from| next_record(&bytes, from).and_then(|(start, end)| Some(start..end.ok()?));
        let records = std::iter::successors(after(0), |last| after(last.end)).collect_vec();
        ensure!(
            continued(block.checksum, records.iter().map(|at| &bytes[at.clone()])) == checksum
                && index - block.first < records.len(),
            "{name} has changed since it was opened"
        );
        Ok((block, bytes, records))
    }
}

fn continued<'a>(checksum: u32, records: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
    records.into_iter().for_each(|record| hasher.update(record));
    hasher.finalize()
}
