//! Files of records: `file` finds them, `record` makes one an example, `turns` finds the answers in a
//! conversation, and `prompts` reads those that are for generation.

mod file;
mod prompts;
mod record;
mod turns;

use std::fmt;
use std::path::Path;

use itertools::Itertools;
use rayon::prelude::*;
use shardwise_tensor::{Result, ensure, usage};

use self::file::{Index, Input, Raw};
pub use self::prompts::{Prompt, read_prompts};
use self::record::{Record, Text, Words};
use crate::json::{Keys, decode};
use crate::tokenizer::template::Templates;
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
    /// It has records if its name ends in `.jsonl` or `.ndjson`, or if it starts with JSON objects. Otherwise it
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

/// Whether it is JSON objects, which must never be taken for text, even if they are no records of ours.
fn has_records(input: &Input) -> Result<bool> {
    const ENOUGH: usize = 1 << 20;
    let extension = input.path.extension().unwrap_or_default().to_ascii_lowercase();
    let head = input.read(0, ENOUGH)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&head);
    let first =
        file::next_record(text.as_bytes(), 0).filter(|(start, _)| text.as_bytes()[*start] == b'{');
    let is_object = |text: &str| Keys::parse(text).is_ok_and(|keys| !keys.0.is_empty());
    // The first may be damaged.
    let next = text.lines().filter(|line| !line.trim().is_empty()).skip(1).take(2).collect_vec();
    Ok(match first {
        _ if extension == "jsonl" || extension == "ndjson" => true,
        _ if !next.is_empty() && next.iter().all(|line| is_object(line)) => true,
        None => false,
        Some(_) if extension == "json" => true,
        Some((start, Ok(end))) => is_object(&text[start..end]),
        Some((_, Err(cause))) => cause.is_eof() && head.len() == ENOUGH,
    })
}

/// The [`Examples`] of a file of records. They stay in the file, and are tokenized when they are asked for.
pub struct Records {
    input: Input,
    index: Index,
    tokenizer: Option<Tokenizer>,
    /// The first record that goes through the chat template.
    first_chat: Option<usize>,
}

impl Records {
    fn scan(input: Input, config: &Config, load: impl Fn() -> Result<Tokenizer>) -> Result<Self> {
        let (mut index, mut tokenizer, mut has_target) = (Index::default(), None, false);
        let mut first_chat = None;
        input.scan(|raw: &[Raw]| {
            let (mut verdicts, mut lines, mut words) = (Vec::new(), Vec::new(), Vec::new());
            for (raw, record) in raw
                .iter()
                .zip(raw.par_iter().map(|raw| Record::parse(raw.bytes)).collect::<Vec<_>>())
            {
                index.add(raw);
                match record {
                    Ok(Record::Words(record)) => {
                        if let Words::Chat(..) = record {
                            first_chat.get_or_insert(index.count - 1);
                        }
                        lines.push(raw.line);
                        words.push(record);
                    }
                    Ok(Record::Ids(example)) => verdicts
                        .push((raw.line, example.check(config).map(|()| example.targets() > 0))),
                    Err(error) => verdicts.push((raw.line, Err(error))),
                }
            }
            if !words.is_empty() {
                let tokenizer = match &mut tokenizer {
                    Some(tokenizer) => tokenizer,
                    none => none.insert(load()?),
                };
                verdicts.extend(lines.into_iter().zip(check(words, tokenizer, config)));
            }
            for (line, verdict) in verdicts.into_iter().sorted_by_key(|(line, _)| *line) {
                has_target |= verdict.map_err(|error| input.at_line(line, error))?;
            }
            Ok(())
        })?;
        let name = input.path.display();
        ensure!(index.count > 0, "{name} holds no record");
        ensure!(
            has_target,
            "no record of {name} has anything to learn, such as a turn of the assistant"
        );
        Ok(Self { input, index, tokenizer, first_chat })
    }
}

/// Whether each record has a target. One is tokenized only if that could give ids beyond the model's.
fn check(records: Vec<Words>, tokenizer: &Tokenizer, config: &Config) -> Vec<Result<bool>> {
    let beyond = tokenizer.added_beyond(config.vocabulary);
    let check = |text: Text| {
        if beyond.as_ref().is_none_or(|tokens| tokens.iter().any(|token| text.text.contains(token)))
        {
            let tokens = tokenizer.encode_start(&text.text, config.context)?;
            text.example(tokenizer, tokens)?.check(config)?;
        }
        Ok(text.counted.iter().any(|bytes| !bytes.is_empty()))
    };
    Words::texts(records, tokenizer, 0).into_par_iter().map(|text| check(text?)).collect()
}

impl Examples for Records {
    fn count(&self) -> usize {
        self.index.count
    }

    fn get(&self, index: usize, enough: usize) -> Result<Example> {
        self.index.with_record(&self.input, index, |bytes| match Record::parse(bytes)? {
            Record::Ids(example) => Ok(example),
            Record::Words(words) => {
                let tokenizer =
                    self.tokenizer.as_ref().ok_or_else(|| usage!("text needs a tokenizer"))?;
                let text = |reach| Words::texts(vec![words.clone()], tokenizer, reach).remove(0);
                let tokens = tokenizer.encode_start(&text(0)?.text, enough)?;
                text(tokens.last().map_or(0, |&(_, end)| end))?.example(tokenizer, tokens)
            }
        })
    }

    fn checksum(&self, count: usize) -> Result<u32> {
        let tokenizer =
            self.tokenizer.as_ref().filter(|_| self.first_chat.is_some_and(|at| at < count));
        let template = tokenizer.map_or(Ok(0), |it| it.templates().map(Templates::checksum))?;
        Ok(self.index.checksum(&self.input, count)? ^ template)
    }
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Records({} in {:?})", self.index.count, self.input.path)
    }
}
