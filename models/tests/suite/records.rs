//! Files of records, and chat templates.

use std::fs;

use itertools::Itertools;
use serde_json::{Map, Value, json};
use shardwise_models::{Chat, Dataset, Example, Examples, Records, Tokenizer, read_prompts};
use shardwise_tensor::Result;
use tempfile::{TempDir, tempdir};

use crate::{assert_refused, llama_with};

const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}";
const END: u32 = 1;
const BEYOND: u32 = 128;

/// A model's folder, in which the id of an ASCII character is its code.
struct Folder(TempDir);

impl Folder {
    fn new(settings: Value) -> Self {
        let (folder, mut settings) = (Self(tempdir().unwrap()), settings);
        let name = |id: u8| match id {
            0 => "<s>".to_owned(),
            1 => "<end>".to_owned(),
            _ => char::from(id).to_string(),
        };
        let vocabulary = Map::from_iter((0..128).map(|id| (name(id), json!(id))));
        let start = json!({
            "type": "TemplateProcessing", "pair": [],
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        });
        let tokenizer = json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}, "post_processor": start});
        settings.as_object_mut().unwrap().extend(
            [("bos_token", "<s>"), ("eos_token", "<end>"), ("mask_token", "<image>")]
                .map(|(role, token)| (role.into(), token.into())),
        );
        folder
            .with("tokenizer.json", tokenizer.to_string())
            .with("tokenizer_config.json", settings.to_string())
    }

    fn of_template(template: &str) -> Self {
        Self::new(json!({"chat_template": template}))
    }

    fn with(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
        self
    }

    fn records(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<Box<Records>> {
        let (path, config) = (self.0.path().join(name), llama_with(json!({"vocab_size": BEYOND}))?);
        fs::write(&path, bytes).unwrap();
        match Dataset::open(path, &config, || Tokenizer::open(&self.0))? {
            Dataset::Records(records) => Ok(records),
            other => panic!("{name} was read as {other:?}"),
        }
    }

    /// The text of a record, with its targets in brackets.
    fn marked(&self, record: Value) -> Result<String> {
        let Example { ids, labels, .. } =
            self.records("data.jsonl", record.to_string())?.get(0, 1000)?;
        let runs = ids.into_iter().zip(labels).chunk_by(|(_, label)| *label >= 0);
        let shown = |(counts, run): (bool, Vec<u32>)| {
            if counts { format!("[{}]", text(&run)) } else { text(&run) }
        };
        Ok(runs
            .into_iter()
            .map(|(counts, run)| (counts, run.map(|(id, _)| id).collect()))
            .map(shown)
            .collect())
    }

    fn asked(&self, chat: Value) -> Result<String> {
        let chat: Chat =
            serde_json::from_str(chat.as_str().map_or(&chat.to_string(), |text| text)).unwrap();
        Ok(text(&Tokenizer::open(&self.0)?.encode_chat(&chat)?))
    }
}

/// `^` is the start token, and `$` the end token.
fn text(ids: &[u32]) -> String {
    ids.iter().map(|&id| ['^', '$'].get(id as usize).copied().unwrap_or(id as u8 as char)).collect()
}

fn turns(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].iter().cycle();
    roles.zip(texts).map(|(role, content)| json!({"role": role, "content": content})).collect()
}

#[test]
fn only_answers_count_in_each_kind_of_record() -> Result<()> {
    let folder = Folder::of_template(TEMPLATE);
    let unwanted = json!({"role": "assistant", "content": "B", "weight": 0});
    for (record, wanted) in [
        (json!({"messages": turns(&["A", "B", "C", "D", "E"])}), "u:A$a:[B$]u:C$a:[D$]u:E$"),
        (json!({"messages": turns(&["<end>", "B"]), "prompt": "ignored", "id": 7}), "u:$$a:[B$]"),
        (json!({"messages": [unwanted, turns(&["", "D"])[1]]}), "a:B$a:[D$]"),
        (
            json!({"prompt": turns(&["A", "B", "C"]), "completion": [turns(&["", "D"])[1]]}),
            "u:A$a:B$u:C$a:[D$]",
        ),
        (json!({"prompt": "1+1=", "completion": "2", "messages": null}), "^1+1=[2$]"),
        (json!({"text": "so<end>"}), "^[so$]"),
        (
            json!({"input_ids": [0, 65, 66], "labels": [-100, -100, 66], "attention_mask": [0, 1, 1]}),
            "A[B]",
        ),
        (json!({"input_ids": [65, 66, 67], "attention_mask": [1.0, 1.0, 0.0]}), "[AB]"),
        (json!({"input_ids": [65, 66, 67], "completion_mask": [0, 1, 1]}), "A[BC]"),
        (json!({"input_ids": [65, 66, 67], "assistant_masks": [false, true, false]}), "A[B]C"),
        (
            json!({"messages": [{"role": "assistant", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]}]}),
            "a:[AB$]",
        ),
    ] {
        assert_eq!(folder.marked(record)?, wanted);
    }
    Ok(())
}

#[test]
fn answers_are_found_where_a_template_rewrites_earlier_turns() -> Result<()> {
    let thinks = "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}hm {% endif %}\
                  {{ m.content.split('|')[-1] }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}";
    let record = || json!({"messages": turns(&["A", "why|B", "C", "D"])});
    assert_eq!(Folder::of_template(thinks).marked(record())?, "u:A$a:[B$]u:C$a:[hm D$]");
    let moves_a_note = "{% for m in messages %}{% if m.role == 'user' and loop.revindex <= 2 %}note {% endif %}{{ m.content }}<end>{% endfor %}";
    assert_eq!(Folder::of_template(moves_a_note).marked(record())?, "A$[why|B$]note C$[D$]");
    let calls = thinks.replace("<end>", "{% for call in m.tool_calls %}{{ ' ' if m.content }}call {{ call.function.name }}({{ tools[0].x }}){% endfor %}<end>");
    let mut messages = turns(&["A", "", "C", "D"]);
    messages[1]["tool_calls"] = json!([{"function": {"name": "f"}}]);
    for tools in [json!([{"x": 1}]), json!(r#"[{"x": 1}]"#)] {
        let record = json!({"messages": messages, "tools": tools});
        assert_eq!(Folder::of_template(&calls).marked(record)?, "u:A$a:[call f(1)$]u:C$a:[hm D$]");
    }
    Ok(())
}

#[test]
fn the_checksum_of_chats_covers_their_template() -> Result<()> {
    let checksum = |template: &str| {
        let record = json!({"messages": turns(&["A", "B"])}).to_string();
        Folder::of_template(template).records("data.jsonl", record)?.checksum(1)
    };
    assert_ne!(checksum(TEMPLATE)?, checksum(&format!("so {TEMPLATE}"))?);
    Ok(())
}

#[test]
fn a_long_record_is_tokenized_only_as_far_as_needed() -> Result<()> {
    let records = Folder::of_template(TEMPLATE)
        .records("data.jsonl", json!({"text": "ab".repeat(1 << 20)}).to_string())?;
    assert!((11..5000).contains(&records.get(0, 10)?.ids.len()));
    Ok(())
}

#[test]
fn a_file_gives_the_same_records_however_it_was_saved() -> Result<()> {
    let folder = Folder::of_template(TEMPLATE);
    // Together they cross several blocks of the index, and the end of a chunk that is read.
    let all = Vec::from_iter(
        (0..900).map(|at| json!({"input_ids": [at % 99, 5], "note": "é\n".repeat(at)})),
    );
    let lines = |end: &str| all.iter().map(|record| format!("{record}{end}")).collect::<String>();
    let wide = |text: String| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for (name, bytes) in [
        ("data.jsonl", lines("\n").trim_end().into()),
        ("DATA.JSONL", format!("\u{feff}\r\n{}", lines(" \r\n\r\n")).into()),
        ("mac.ndjson", lines("\r").into()),
        ("joined.jsonl", lines("\n\u{feff}").into()),
        ("windows.jsonl", wide(format!("\u{feff}{}", lines("\r\n")))),
        ("lines.json", lines("\n").into()),
        ("lines.txt", lines("\n").into()),
        ("list.json", format!("{:#}", json!(all)).into()),
    ] {
        let records = folder.records(name, bytes)?;
        assert_eq!(records.count(), all.len(), "{name}");
        for at in (0..all.len()).rev().step_by(7) {
            assert_eq!(records.get(at, 9)?.ids, [at as u32 % 99, 5], "{name}");
        }
    }
    let (short, long) = (
        folder.records("a.jsonl", all[..500].iter().join("\r\n"))?,
        folder.records("b.jsonl", lines("\n"))?,
    );
    assert!(
        short.checksum(500)? == long.checksum(500)?
            && short.checksum(500)? != long.checksum(499)?
    );
    folder.with("b.jsonl", lines("\n").replacen("[0,", "[7,", 1));
    assert_refused(long.get(0, 9), "has changed since it was opened");
    Ok(())
}

#[test]
fn a_bad_record_is_refused_with_its_line() {
    let refusing = format!(
        "{{% if messages[0].content == 'no' %}}{{{{ raise_exception('Not so') }}}}{{% endif %}}{TEMPLATE}"
    );
    let folder = Folder::of_template(&refusing);
    let chat = |text| json!({"messages": turns(&[text, "B"])}).to_string();
    for (record, cause) in [
        (r#"{"text": "open"#, "not JSON"),
        ("text", "not JSON"),
        ("7", "a record is a JSON object"),
        (r#"{"prompt": "A"}"#, "a record needs messages, prompt with completion"),
        (r#"{"input_ids": [1, 128]}"#, "token id 128"),
        (r#"{"input_ids": [1, 2], "labels": [1]}"#, "there are 2 input_ids, but 1 labels"),
        (r#"{"input_ids": [1, 2], "labels": [1, -1]}"#, "labels: token id -1"),
        (r#"{"messages": [{"from": "human"}]}"#, "a message needs a \"role\""),
        (
            r#"{"messages": [{"role": "Assistant", "content": ""}]}"#,
            "the role \"Assistant\" should be",
        ),
        (r#"{"messages": [{"role": "user"}]}"#, "a message needs a \"content\""),
        (
            r#"{"messages": [{"role": "human", "content": ""}]}"#,
            "the role \"human\" should be \"user\"",
        ),
        (
            r#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#,
            "a message needs a \"content\"",
        ),
        (r#"{"messages": [], "tools": "f"}"#, "tools must be a list of objects"),
        (
            r#"{"input_ids": [1, 2], "completion_mask": [1]}"#,
            "there are 2 input_ids, but completion_mask has 1",
        ),
        (&chat("no"), "the chat template failed: invalid operation: Not so"),
        (&chat("<image>"), "token id 128"),
    ] {
        let text = format!("{0}\r\n\r\n{record}\r\n{0}", chat("A"));
        assert_refused(folder.records("data.jsonl", text), &format!("data.jsonl, line 3: {cause}"));
    }
    assert_refused(folder.records("data.jsonl", b"{\"text\": \"\xe9\"}"), "line 1: not UTF-8");
    assert_refused(folder.records("data", r#"{"instruction": "A"}"#), "line 1: a record needs");
    assert_refused(
        folder.records("data", format!("ges\": []}}\n{}", chat("A"))),
        "line 1: not JSON",
    );
    assert_refused(folder.records("data.jsonl", "\n"), "holds no record");
    assert_refused(
        folder.records("data.jsonl", json!({"messages": turns(&["A"])}).to_string()),
        "anything to learn",
    );
    assert_refused(
        folder.records("data.jsonl", format!("{{\"text\": \"{}\"}}", "a".repeat(17 << 20))),
        "longer than 16 MiB",
    );
    assert_refused(Folder::new(json!({})).records("data.jsonl", chat("A")), "has no chat template");
    let folder = folder.with("prompts.jsonl", "{\"prompt\": \"A\"}\n{\"text\": \"B\"}");
    assert_refused(
        read_prompts(folder.0.path().join("prompts.jsonl"), Ok),
        "line 2: a record needs tokens",
    );
}

#[test]
fn a_template_is_found_wherever_transformers_stores_it() -> Result<()> {
    let listed = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    let (plain, with_tools) =
        (json!({"messages": turns(&["A"])}), json!({"messages": turns(&["A"]), "tools": []}));
    for (folder, wanted) in [
        (
            Folder::of_template("key").with("chat_template.json", r#"{"chat_template": "old"}"#),
            ["key", "key"],
        ),
        (
            Folder::new(json!({})).with("chat_template.json", r#"{"chat_template": "old"}"#),
            ["old", "old"],
        ),
        (Folder::new(json!({"chat_template": listed})), ["listed", "tools"]),
        (
            Folder::of_template("key").with("chat_template.jinja", "\u{feff}a\r\nb\r\n"),
            ["a\nb", "a\nb"],
        ),
        (
            Folder::of_template("key")
                .with("chat_template.jinja", "file")
                .with("additional_chat_templates/tool_use.jinja", "more"),
            ["file", "more"],
        ),
    ] {
        assert_eq!([folder.asked(plain.clone())?, folder.asked(with_tools.clone())?], wanted);
    }
    Ok(())
}

#[test]
fn a_template_has_what_transformers_gives_it() -> Result<()> {
    let chat = r#"{"messages": [{"role": "user", "content": " a "}], "tools": [{"z": [1.5, null], "a": "<é'"}]}"#;
    for (template, wanted) in [
        ("{{ bos_token }}{{ messages[0].content.strip() }}{{ eos_token }}", "^a$"),
        ("  {% if true %}\na\n  {% endif %}\n{%- generation -%} b {%- endgeneration %}", "a\nb"),
        ("{{ tools[0] | tojson(ensure_ascii=true) }}", r#"{"z": [1.5, null], "a": "<\u00e9'"}"#),
        (
            "{{ {'b': [], 'a': [1]} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [\n  1\n ],\n \"b\": []\n}",
        ),
        ("{{ documents is iterable }} {{ strftime_now('%Y') | length }}", "False 4"),
    ] {
        assert_eq!(Folder::of_template(template).asked(chat.into())?, wanted);
    }
    assert_eq!(Tokenizer::open(&Folder::of_template("<end>").0)?.encode_chat(&Chat::new())?, [END]);
    Ok(())
}

#[test]
fn a_template_is_stopped_before_it_takes_long_or_much() {
    let repeated = |step: &str, then: &str| {
        format!(
            "{{% set s = namespace(x=['ab']) %}}{{% for _ in range(99999) %}}{{% set s.x = {step} %}}{{% endfor %}}{then}"
        )
    };
    for template in [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".to_owned(),
        "{{ 'a' * 99999999 }}".to_owned(),
        "{{ '{:9999999999}'.format('a') }}".to_owned(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(),
        "{% include '/etc/passwd' %}".to_owned(),
        repeated("s.x ~ s.x", ""),
        repeated("[[[[[[[[s.x]]]]]]]]", ""),
        repeated("[s.x, s.x]", "").replace("99999", "60") + "{{ s.x | tojson }}",
    ] {
        assert_refused(
            Folder::of_template(&template).asked(json!({"messages": []})),
            "chat template",
        );
    }
}
