//! Files of records: `file` finds them, `record` makes one an example, `turns` finds the answers in a
//! conversation, and `prompts` reads those that are for generation.

mod file;
mod prompts;
mod record;
mod turns;

use std::fmt;
use std::path::Path;

use rayon::prelude::*;
use shardwise_tensor::{Result, ensure, usage};

use self::file::{Index, Input, Raw};
pub use self::prompts::{Prompt, read_prompts};
use self::record::{KEYS, Record};
use crate::json::{Keys, decode};
use crate::tokenizer::template;
use crate::train::tokens_in;
use crate::{Config, Data, Example, Examples, Tokenizer};

/// What a file has to train on.
#[derive(Debug)]
#[non_exhaustive]
pub enum Dataset {
    /// One stream, from text or a `.json` list of ids.
    Tokens(Vec<u32>),
    /// JSON records.
    Records(Box<Records>),
}

impl Dataset {
    /// Reads the file at `path`, and checks all of it against `config`. `tokenizer` is called only if it
    /// has text.
    ///
    /// It has records if its name ends in `.jsonl` or `.ndjson`, or if it starts with one. Otherwise it
    /// is read as by [`read_tokens`](crate::read_tokens).
    pub fn open(
        path: impl AsRef<Path>,
        config: &Config,
        tokenizer: impl Fn() -> Result<Tokenizer>,
    ) -> Result<Self> {
        let (path, input) = (path.as_ref(), Input::open(path.as_ref())?);
        if has_records(&input)? {
            return Records::scan(input.in_utf8()?, config, tokenizer)
                .map(|records| Self::Records(records.into()));
        }
        let text = decode(path, &input.read(0, usize::MAX)?)?;
        tokens_in(path, text, |text| tokenizer()?.encode(text, false)).map(Self::Tokens)
    }
}

impl<'a> From<&'a Dataset> for Data<'a> {
    fn from(dataset: &'a Dataset) -> Self {
        match dataset {
            Dataset::Tokens(tokens) => tokens.into(),
            Dataset::Records(records) => (&**records).into(),
        }
    }
}

fn has_records(input: &Input) -> Result<bool> {
    const ENOUGH: usize = 1 << 20;
    let extension = input.path.extension().unwrap_or_default().to_ascii_lowercase();
    let head = input.read(0, ENOUGH)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&head);
    let first =
        file::next_record(text.as_bytes(), 0).filter(|(start, _)| text.as_bytes()[*start] == b'{');
    Ok(match first {
        _ if extension == "jsonl" || extension == "ndjson" => true,
        None => false,
        Some(_) if extension == "json" => true,
        Some((start, Ok(end))) => Keys::parse(&text[start..end])
            .is_ok_and(|keys| KEYS.iter().any(|key| keys.mentions(key))),
        Some((_, Err(cause))) => cause.is_eof() && head.len() == ENOUGH,
    })
}

/// The [`Examples`] of a file of records. They stay in the file, and are tokenized when they are asked for.
pub struct Records {
    input: Input,
    index: Index,
    tokenizer: Option<Tokenizer>,
}

impl Records {
    fn scan(input: Input, config: &Config, load: impl Fn() -> Result<Tokenizer>) -> Result<Self> {
        let (mut index, mut tokenizer, mut has_target) = (Index::default(), None, false);
        let pool = template::pool()?;
        input.scan(|raw: &[Raw]| {
            let records: Vec<_> =
                pool.install(|| raw.par_iter().map(|raw| Record::parse(raw.bytes)).collect());
            if tokenizer.is_none()
                && records.iter().any(|record| matches!(record, Ok(Record::Words(_))))
            {
                tokenizer = Some(
                    load()
                        .map(|tokenizer| (tokenizer.added_beyond(config.vocabulary), tokenizer))?,
                );
            }
            let check = |record: Result<Record>| check(record?, config, tokenizer.as_ref());
            let verdicts: Vec<_> = pool.install(|| records.into_par_iter().map(check).collect());
            for (raw, verdict) in raw.iter().zip(verdicts) {
                has_target |= verdict.map_err(|error| input.at_line(raw.line, error))?;
                index.add(raw);
            }
            Ok(())
        })?;
        let name = input.path.display();
        ensure!(index.count > 0, "{name} holds no record");
        ensure!(
            has_target,
            "no record of {name} has anything to learn, such as a turn of the assistant"
        );
        Ok(Self { input, index, tokenizer: tokenizer.map(|(_, tokenizer)| tokenizer) })
    }
}

/// Gives whether the record has a target. It is tokenized only if that could give ids `beyond` the model's.
fn check(
    record: Record,
    config: &Config,
    tokenizer: Option<&(Option<Vec<String>>, Tokenizer)>,
) -> Result<bool> {
    match (record, tokenizer) {
        (Record::Ids(example), _) => example.check(config).map(|()| example.targets() > 0),
        (Record::Words(words), Some((beyond, tokenizer))) => {
            let text = words.text(tokenizer)?;
            if beyond
                .as_ref()
                .is_none_or(|tokens| tokens.iter().any(|token| text.text.contains(token)))
            {
                text.example(tokenizer, config.context)?.check(config)?;
            }
            Ok(text.counted.iter().any(|bytes| !bytes.is_empty()))
        }
        (_, None) => Err(no_tokenizer()),
    }
}

fn no_tokenizer() -> shardwise_tensor::Error {
    usage!("text needs a tokenizer")
}

impl Examples for Records {
    fn count(&self) -> usize {
        self.index.count
    }

    fn get(&self, index: usize, enough: usize) -> Result<Example> {
        self.index.with_record(&self.input, index, |bytes| match Record::parse(bytes)? {
            Record::Ids(example) => Ok(example),
            Record::Words(words) => {
                let tokenizer = self.tokenizer.as_ref().ok_or_else(no_tokenizer)?;
                words.text(tokenizer)?.example(tokenizer, enough)
            }
        })
    }

    fn checksum(&self, count: usize) -> Result<u32> {
        self.index.checksum(&self.input, count)
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Records({} in {:?})", self.index.count, self.input.path)
    }
}
