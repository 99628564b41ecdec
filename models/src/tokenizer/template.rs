//! A model's chat templates, run as transformers runs them.
//!
//! A template comes with a model, so it is not trusted. It can reach no file, and its work and memory
//! are bounded by fuel, which grows with the conversation. Fuel misses some work within one instruction,
//! such as comparing lists that hold one list many times over, so there is a deadline too.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use jiff::ZonedDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};
use rayon::{ThreadPool, ThreadPoolBuilder};
use regex::Regex;
use shardwise_tensor::{Error, Result, ensure, usage};

use super::to_json::to_json;
use super::{Chat, File};
use crate::json::read_text;
use crate::pretrained::TEMPLATES;

/// The fuel for any conversation, and what each message adds. A unit pays for one instruction or 64 bytes.
const FUEL: (u64, u64) = (200_000, 2_000);
const MAX_BYTES: usize = 1 << 20;
/// Each unit of fuel can nest a value one level deeper, and printing or dropping that recurses.
const STACK: usize = 256 << 20;
const MAX_THREADS: usize = 8;
/// How long nothing may come of a template, in ticks. A process that was suspended has lost one tick.
const PATIENCE: (u32, Duration) = (30, Duration::from_millis(100));

/// The text of the usual template, and of the one for a conversation with tools.
pub(super) struct Sources {
    default: String,
    tool_use: Option<String>,
}

impl Sources {
    /// Files of their own go before `tokenizer_config.json`, and that before a processor's file.
    pub fn fetch(
        model: impl Display,
        settings: &File,
        mut file: impl FnMut(&str) -> Result<Option<PathBuf>>,
    ) -> Result<Self> {
        ensure!(
            settings.get("sanitize_control_tokens")? != Some(true),
            "{}: sanitize_control_tokens is not supported",
            settings.name
        );
        let mut text = |name: &str| file(name)?.map(|path| read_text(&path)).transpose();
        let mut named = BTreeMap::new();
        named.extend(text("chat_template.jinja")?.map(|text| ("default".to_owned(), text)));
        for name in ["default", "tool_use"] {
            named.extend(
                text(&format!("{TEMPLATES}/{name}.jinja"))?.map(|text| (name.to_owned(), text)),
            );
        }
        if named.is_empty() {
            named = listed_in(settings)?;
        }
        if named.is_empty() {
            named = listed_in(&File::read("chat_template.json", file("chat_template.json")?)?)?;
        }
        let default = named.remove("default").ok_or_else(|| {
            usage!("{model} has no chat template; use a chat model, or put one in its chat_template.jinja")
        })?;
        Ok(Self { default, tool_use: named.remove("tool_use") })
    }
}

/// The templates under the key `chat_template`, by name.
fn listed_in(file: &File) -> Result<BTreeMap<String, String>> {
    #[derive(serde::Deserialize)]
    struct Named {
        name: String,
        template: String,
    }
    const KEY: &str = "chat_template";
    Ok(match file.json.0.get(KEY) {
        Some(serde_json::Value::String(text)) => [("default".to_owned(), text.clone())].into(),
        Some(serde_json::Value::Object(_)) => file.get(KEY)?.unwrap_or_default(),
        _ => file
            .get::<Vec<Named>>(KEY)?
            .into_iter()
            .flatten()
            .map(|it| (it.name, it.template))
            .collect(),
    })
}

pub(crate) struct Templates {
    renderer: Arc<Renderer>,
    pool: OnceLock<Result<ThreadPool>>,
    has_hung: AtomicBool,
}

impl Templates {
    pub(super) fn new(sources: Sources, special_tokens: BTreeMap<String, String>) -> Self {
        let renderer = Renderer {
            sources,
            special_tokens,
            compiled: Default::default(),
            rendered: AtomicUsize::new(0),
        };
        Self {
            renderer: Arc::new(renderer),
            pool: OnceLock::new(),
            has_hung: AtomicBool::new(false),
        }
    }

    pub fn checksum(&self) -> u32 {
        let Sources { default, tool_use } = &self.renderer.sources;
        let text = [default, tool_use.as_deref().unwrap_or("")].concat();
        crc32fast::hash(text.replace("\r\n", "\n").as_bytes())
    }

    /// Runs `work` on the templates' own threads, and gives up on it once it has rendered nothing for a while.
    pub fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Renderer) -> T + Send + 'static,
    ) -> Result<T> {
        let pool = self.pool.get_or_init(|| {
            let threads =
                std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
            let pool = ThreadPoolBuilder::new()
                .num_threads(threads)
                .stack_size(STACK)
                .panic_handler(drop)
                .build();
            pool.map_err(|cause| {
                usage!("can't start the threads that run the chat template: {cause}")
            })
        });
        ensure!(!self.has_hung.load(Relaxed), "{TOO_MUCH}");
        let ((sender, outcome), renderer) = (mpsc::channel(), self.renderer.clone());
        pool.as_ref().map_err(Error::clone)?.spawn(move || drop(sender.send(work(&renderer))));
        let (mut seen, mut idle) = (self.renderer.rendered.load(Relaxed), 0);
        while idle < PATIENCE.0 {
            match outcome.recv_timeout(PATIENCE.1) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(usage!("the chat template broke its engine"));
                }
                Err(RecvTimeoutError::Timeout) => {
                    let now = self.renderer.rendered.load(Relaxed);
                    (seen, idle) = (now, if now == seen { idle + 1 } else { 0 });
                }
            }
        }
        self.has_hung.store(true, Relaxed);
        Err(usage!("{TOO_MUCH}"))
    }
}

/// What the work that [`Templates::run`] runs renders with.
pub(crate) struct Renderer {
    sources: Sources,
    /// Such as `bos_token`.
    special_tokens: BTreeMap<String, String>,
    /// For each source, once it has been used.
    compiled: [OnceLock<Result<Environment<'static>>>; 2],
    rendered: AtomicUsize,
}

impl Renderer {
    /// The text of `chat`, and if it `asks`, what the model's next turn begins with.
    pub fn render(&self, chat: &Chat, asks: bool) -> Result<String> {
        let (slot, source) = match self.sources.tool_use.as_ref().filter(|_| chat.tools.is_some()) {
            Some(source) => (&self.compiled[1], source),
            None => (&self.compiled[0], &self.sources.default),
        };
        let context = minijinja::context! {
            messages => chat.messages.iter().map(|message| message.0.clone()).collect::<Value>(),
            tools => chat.tools.clone(),
            documents => (),
            add_generation_prompt => asks,
        };
        let mut engine = slot.get_or_init(|| self.compile(source)).clone()?;
        engine
            .set_fuel(Some(FUEL.0 + FUEL.1 * chat.messages.len() as u64 + chat.bytes() as u64 / 4));
        let text = engine.get_template(NAME).and_then(|template| template.render(context));
        self.rendered.fetch_add(1, Relaxed);
        text.map_err(failed)
    }

    fn compile(&self, source: &str) -> Result<Environment<'static>> {
        /// transformers' marks around an answer, which change no text.
        static MARKS: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(\{%[-+]?)[ \t\n]*(end)?generation[ \t\n]*([-+]?%\})")
                .expect("the pattern is valid")
        });
        /// `str.format` fills such a field before any fuel is spent.
        static WIDE_FIELD: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\{[^{}]*:[^{}]*\d{3}").expect("the pattern is valid"));
        ensure!(
            source.len() <= MAX_BYTES,
            "the chat template is longer than {} MiB",
            MAX_BYTES >> 20
        );
        // Jinja reads any line end in a template as `\n`.
        let source = source.replace("\r\n", "\n");
        let source = MARKS.replace_all(&source, "$1 ${2}with $3").into_owned();

        let (mut engine, now) = (Environment::new(), ZonedDateTime::now());
        engine.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .map_err(failed)?,
        );
        engine.set_unknown_method_callback(|state, value, method, arguments| {
            if method == "format" && value.as_str().is_some_and(|text| WIDE_FIELD.is_match(text)) {
                return Err(ErrorKind::OutOfFuel.into());
            }
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
        });
        // Templates ask this of `tools`, and Python can't iterate over `None`.
        engine.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        engine.add_filter("tojson", to_json);
        engine.add_function("raise_exception", |message: Value| Err::<Value, _>(refusal(message)));
        engine.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, &now).map_err(refusal)
        });
        for (role, token) in &self.special_tokens {
            engine.add_global(role.clone(), token.clone());
        }
        engine.add_template_owned(NAME, source).map_err(failed)?;
        Ok(engine)
    }
}

const NAME: &str = "chat template";
const TOO_MUCH: &str = "the chat template does too much work, or gives too much text";

fn refusal(cause: impl Display) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

fn failed(cause: minijinja::Error) -> Error {
    match cause.kind() {
        ErrorKind::OutOfFuel => {
            usage!("{TOO_MUCH}")
        }
        _ => usage!("the chat template failed: {}", cause.to_string().escape_debug()),
    }
}
