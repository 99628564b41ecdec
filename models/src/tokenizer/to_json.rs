//! The filter `tojson` of chat templates.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

/// Python's `json.dumps`. Jinja's own filter escapes for HTML, and transformers' does not.
pub(super) fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let [comma, colon] = match separators.as_deref() {
        Some([comma, colon]) => [comma.as_str(), colon],
        _ => [if indent.is_some() { "," } else { ", " }, ": "],
    };
    let is_on = |key| options.get::<Option<bool>>(key).map(|flag| flag == Some(true));
    let (is_ascii, is_sorted) = (is_on("ensure_ascii")?, is_on("sort_keys")?);
    options.assert_all_used()?;
    let mut json = Json { state, text: String::new(), indent, comma, colon, is_ascii, is_sorted };
    json.value(value, 0).map(|()| json.text)
}

struct Json<'a, 'template, 'engine> {
    state: &'a State<'template, 'engine>,
    text: String,
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    is_ascii: bool,
    is_sorted: bool,
}

impl Json<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        if !is_map && !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
            return self
                .push(&serde_json::to_string(value).map_err(|cause| {
                    Error::new(ErrorKind::InvalidOperation, cause.to_string())
                })?);
        }
        let mut items = Vec::new();
        for item in value.try_iter()? {
            self.state.consume_fuel(1)?;
            items.push(item);
        }
        if is_map && self.is_sorted {
            items.sort();
        }
        self.push(if is_map { "{" } else { "[" })?;
        for (index, item) in items.iter().enumerate() {
            self.push(if index > 0 { self.comma } else { "" })?;
            self.new_line(depth + 1)?;
            if is_map {
                self.value(&item.to_string().into(), depth)?;
                self.push(self.colon)?;
            }
            self.value(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.push(if is_map { "}" } else { "]" })
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(width) = self.indent.map(|indent| indent.saturating_mul(depth)) else {
            return Ok(());
        };
        self.state.consume_fuel(width as u64 / 64)?;
        self.push(&format!("\n{}", " ".repeat(width)))
    }

    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(text.len() as u64 / 64)?;
        for letter in text.chars() {
            match self.is_ascii && !letter.is_ascii() {
                true => self.text.extend(
                    letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")),
                ),
                false => self.text.push(letter),
            }
        }
        Ok(())
    }
}
