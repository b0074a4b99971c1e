//! Tokenizers and chat templates against the ids that transformers gives.

use layerdiff_model::{Model, ModelError, Tokenizer};
use serde_json::{Value, json};

use crate::copy::{Scratch, assert_refused, fixture, open, read_json};

fn tokenizer(copy: &Scratch) -> Result<Tokenizer, ModelError> {
    copy.open().unwrap().tokenizer()
}

#[test]
fn ids_are_those_of_transformers() {
    for model in ["llama", "qwen3"] {
        let folder = fixture("models").join(model);
        let tokenizer = open(&folder).unwrap().tokenizer().unwrap();
        let cases = read_json(&folder.join("ids.json"));
        assert!(cases.as_array().unwrap().len() >= 6);
        for case in cases.as_array().unwrap() {
            let text = case["text"].as_str().unwrap();
            assert_eq!(json!(tokenizer.encode(text).unwrap()), case["ids"], "{model}: {text:?}");
            assert_eq!(
                json!(tokenizer.encode_chat(text).unwrap()),
                case["chat_ids"],
                "{model}, chat: {text:?}"
            );
        }
    }
}

#[test]
fn a_tokens_text_keeps_its_space() {
    for (model, expected) in [("llama", "<s> in Paris\n"), ("qwen3", "in Paris\n")] {
        let tokenizer = open(&fixture("models").join(model)).unwrap().tokenizer().unwrap();
        let ids = tokenizer.encode("in Paris\n").unwrap();
        let texts: Vec<String> = ids.into_iter().map(|id| tokenizer.token_text(id).unwrap()).collect();
        assert_eq!(texts.concat(), expected);
        assert!(texts.contains(&" Paris".to_owned()), "{texts:?}");
        assert_eq!(tokenizer.token_text(9999), None);
    }
}

#[test]
fn a_template_file_wins_over_a_string_in_the_tokenizer_config() {
    let copy = Scratch::of("llama").edit_json("tokenizer_config.json", |settings| {
        settings["chat_template"] = json!("{{ bos_token }}{{ messages[0].content }}");
    });
    let from_string = tokenizer(&copy).unwrap();
    assert_eq!(from_string.encode_chat("</s>").unwrap(), [1, 2]);
    let copy = copy.write("chat_template.jinja", "{{ eos_token }}{{ bos_token }}");
    assert_eq!(tokenizer(&copy).unwrap().encode_chat("").unwrap(), [2, 1]);
}

#[test]
fn a_missing_or_broken_tokenizer_stops_only_text() {
    assert_refused(Model::builtin().tokenizer(), "has no tokenizer.json; give token ids with --tokens");
    assert_refused(tokenizer(&Scratch::of("mistral")), "has no tokenizer.json; give token ids with --tokens");
    assert_refused(tokenizer(&Scratch::of("qwen3").write("tokenizer.json", "{")), "tokenizer.json (");
}

#[test]
fn a_missing_or_broken_template_stops_only_chat() {
    let chat = |copy: Scratch| {
        let tokenizer = tokenizer(&copy).unwrap();
        assert!(!tokenizer.encode("Paris").unwrap().is_empty());
        tokenizer.encode_chat("Paris")
    };
    assert_refused(chat(Scratch::of("qwen3").remove("chat_template.jinja")), "has no chat template");
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, expected) in [
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('needs a\nsystem turn') }}", "needs a system turn"),
        (endless, "fuel"),
    ] {
        assert_refused(chat(Scratch::of("qwen3").write("chat_template.jinja", template)), expected);
    }
}

#[test]
fn a_vocabulary_and_merges_give_the_ids_of_transformers() {
    let folder = fixture("models/qwen3");
    let (whole, cases) = (read_json(&folder.join("tokenizer.json")), read_json(&folder.join("ids.json")));
    let pair = |pair: &Value| format!("{} {}\n", pair[0].as_str().unwrap(), pair[1].as_str().unwrap());
    let merges: String = whole["model"]["merges"].as_array().unwrap().iter().map(pair).collect();
    let added = whole["added_tokens"]
        .as_array()
        .unwrap()
        .iter()
        .map(|token| (token["id"].to_string(), token.clone()));
    let template = std::fs::read_to_string(folder.join("chat_template.jinja")).unwrap();
    // These are the files that Qwen3-Omni is published with.
    let copy = Scratch::of("qwen3")
        .remove("tokenizer.json")
        .remove("chat_template.jinja")
        .write("vocab.json", whole["model"]["vocab"].to_string())
        .write("merges.txt", format!("#version: 0.2\n{merges}"))
        .write("chat_template.json", json!({"chat_template": template}).to_string())
        .edit_json("tokenizer_config.json", |settings| settings["added_tokens_decoder"] = added.collect());
    let from_parts = tokenizer(&copy).unwrap();
    for case in cases.as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        assert_eq!(json!(from_parts.encode(text).unwrap()), case["ids"], "{text:?}");
        assert_eq!(json!(from_parts.encode_chat(text).unwrap()), case["chat_ids"], "chat: {text:?}");
    }
    let copy = copy
        .edit_json("tokenizer_config.json", |settings| settings["tokenizer_class"] = json!("BartTokenizer"));
    assert_refused(tokenizer(&copy), "\"BartTokenizer\" is not supported");
}

#[test]
fn a_template_tests_values_as_python_does() {
    // The answers are Jinja's, for None, an undefined name, a string, a dict, a list and a number.
    for (test, expected) in [("iterable", "011110"), ("sequence", "011110")] {
        let template = format!(
            "{{% for value in [tools, unset, 'a', messages[0], messages, 1] %}}{{{{ 1 if value is {test} else 0 }}}}{{% endfor %}}"
        );
        let copy = Scratch::of("qwen3").write("chat_template.jinja", template);
        let tokenizer = tokenizer(&copy).unwrap();
        assert_eq!(tokenizer.encode_chat("").unwrap(), tokenizer.encode(expected).unwrap(), "{test}");
    }
}

#[test]
fn a_gemma_4_gguf_starts_with_bos_whatever_it_says() {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let list = |kind: u8, items: Vec<Vec<u8>>| {
        [vec![9, 0, 0, 0, kind, 0, 0, 0], (items.len() as u64).to_le_bytes().to_vec(), items.concat()]
            .concat()
    };
    let entries = [
        ("model", [vec![8, 0, 0, 0], text("gemma4")].concat()),
        ("tokens", list(8, ["a", "b", "<bos>", "ab"].map(text).into())),
        ("token_type", list(0, [1, 1, 3, 1].map(|kind| vec![kind]).into())),
        ("merges", list(8, vec![text("a b")])),
        ("bos_token_id", vec![0, 0, 0, 0, 2]),
        ("add_bos_token", vec![7, 0, 0, 0, 0]),
    ];
    let mut file = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(entries.len() as u64).to_le_bytes()].concat();
    file.extend(
        entries.into_iter().flat_map(|(key, value)| [text(&format!("tokenizer.ggml.{key}")), value].concat()),
    );
    let copy = Scratch::of("qwen3").write("vocabulary.gguf", file);
    let tokenizer = Tokenizer::of_checkpoint(copy.path("vocabulary.gguf").to_str().unwrap()).unwrap();
    assert_eq!(tokenizer.encode("aba").unwrap(), [2, 3, 0]);
}
