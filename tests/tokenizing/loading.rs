//! Which template a folder gives, and what is said when its files will not do.

use serde_json::{Value, json};
use shard::prompt::{Fallback, Form, LoadError, Tokenizer};

use crate::toy;

fn load(files: &[(&str, &str)], chat_template: Option<&str>) -> Result<Tokenizer, LoadError> {
    let tokenizer = toy::byte_level(&[]).to_string();
    Tokenizer::load(toy::folder(&[&[("tokenizer.json", &*tokenizer)], files].concat()).path(), chat_template)
}

fn chat(tools: Value) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools})
}

#[test]
fn an_override_beats_a_template_file_which_beats_the_configuration() {
    let config = "\u{feff}{\"chat_template\": \"config {{ eos_token }}\",\r\n\"eos_token\": {\"content\": \"end\"}}";
    let files = [("tokenizer_config.json", config), ("chat_template.jinja", "file")];
    let rendered = |files, template| toy::rendered(&load(files, template).unwrap(), chat(Value::Null));
    assert_eq!(rendered(&files[..1], None), "config end");
    assert_eq!(rendered(&files, None), "file");
    assert_eq!(rendered(&files, Some("override")), "override");
}

#[test]
fn requests_with_tools_get_the_template_for_tools() {
    let templates = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    let tokenizer = toy::load(&toy::byte_level(&[]), json!({"chat_template": templates}), "llama");
    assert_eq!(toy::rendered(&tokenizer, chat(Value::Null)), "plain");
    assert_eq!(toy::rendered(&tokenizer, chat(json!([{"function": {"name": "ping"}}]))), "tools");
}

#[test]
fn without_a_usable_template_only_chats_are_estimated() {
    for (files, problem) in
        [(&[][..], "no chat template"), (&[("chat_template.jinja", "{% if %}")], "does not compile")]
    {
        let tokenizer = load(files, None).unwrap();
        assert!(tokenizer.template_problem().unwrap().contains(problem));
        assert_eq!(toy::measured(&tokenizer, Form::Chat, chat(Value::Null)).fallback, Some(Fallback::Unrenderable));
        assert_eq!(toy::measured(&tokenizer, Form::Completion, json!({"prompt": "a"})), toy::exactly(&[vec![97]]));
    }
}

#[test]
fn errors_name_their_cause() {
    for (result, cause) in [
        (Tokenizer::load(toy::folder(&[]).path(), None), "has no tokenizer.json"),
        (load(&[], Some("{% if %}")), "the chat template does not compile: syntax error"),
        (load(&[("tokenizer.json", "version https://git-lfs")], None), "tokenizer.json is not usable: expected value"),
        (load(&[("tokenizer.json", r#"{"model": 5}"#)], None), "tokenizer.json is not usable"),
        (load(&[("tokenizer_config.json", "[]")], None), "tokenizer_config.json is not usable"),
    ] {
        let error = result.err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
