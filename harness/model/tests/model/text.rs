//! Tokenizers and chat templates against the ids that transformers gives.

use layerdiff_model::{Model, ModelError, Tokenizer};
use serde_json::json;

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
