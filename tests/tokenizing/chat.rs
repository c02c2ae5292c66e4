//! What a template is given, and what happens to requests that cannot be rendered.

use serde_json::{Value, json};
use shard::prompt::{Fallback, Form, Measured, Tokenizer};

use crate::toy::{self, FIRST_MESSAGE};

fn with_template(source: &str) -> Tokenizer {
    toy::load(&toy::byte_level(&[]), json!({"chat_template": source}), "llama")
}

fn saying(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

#[test]
fn a_template_that_loops_over_content_gets_parts() {
    let tokenizer = with_template("{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}");
    assert_eq!(toy::rendered(&tokenizer, saying(json!("ab"))), "[ab]");
    assert_eq!(toy::rendered(&tokenizer, saying(json!(["a", {"type": "text", "text": "b"}]))), "[a][b]");
}

#[test]
fn reasoning_effort_turns_thinking_on_unless_the_client_says_otherwise() {
    let tokenizer = with_template("{{ reasoning_effort }} {{ enable_thinking }}");
    let rendered = |effort: &str, options: Value| {
        toy::rendered(&tokenizer, json!({"messages": [], "reasoning_effort": effort, "chat_template_kwargs": options}))
    };
    assert_eq!(rendered("low", json!(null)), "low True");
    assert_eq!(rendered("none", json!({})), "none False");
    assert_eq!(rendered("low", json!({"enable_thinking": false})), "low False");
}

#[test]
fn a_continued_message_ends_where_a_trimming_template_ends_it() {
    let mut body = saying(json!("One, "));
    body["continue_final_message"] = true.into();
    assert_eq!(toy::rendered(&with_template("[{{ messages[0].content | trim }}]"), body), "[One,");
}

#[test]
fn a_billing_line_is_dropped_from_the_system_prompt_only() {
    let (tokenizer, text) = (with_template(FIRST_MESSAGE), "x-anthropic-billing-header: 1\nBe brief.");
    assert_eq!(toy::rendered(&tokenizer, json!({"messages": [{"role": "system", "content": text}]})), "Be brief.");
    assert_eq!(toy::rendered(&tokenizer, saying(json!(text))), text);
}

#[test]
fn media_is_estimated() {
    let tokenizer = with_template(FIRST_MESSAGE);
    for part in [
        json!({"type": "image_url", "image_url": {"url": "a".repeat(50_000)}}),
        json!({"type": "text", "text": "", "uuid": "1", "audio_url": "a"}),
        json!({"type": "prompt_embeds", "data": "AAAA"}),
    ] {
        let measured = toy::measured(&tokenizer, Form::Chat, saying(json!([part])));
        assert_eq!(measured.fallback, Some(Fallback::Media));
        assert!((500..550).contains(&measured.prompts[0].tokens));
    }
    let measured = toy::measured(&tokenizer, Form::Completion, json!({"prompt": "a", "prompt_embeds": "AAAA"}));
    assert_eq!((measured.fallback, measured.prompts.len()), (Some(Fallback::Media), 2));
}

#[test]
fn an_image_or_an_unknown_block_keeps_the_hashes_of_the_text_before_it() {
    let tokenizer = with_template("{% for message in messages %}{{ message.content }}{% endfor %}");
    let measured = |block: Value| {
        let text = json!({"type": "text", "text": "word".repeat(40)});
        let Measured { mut prompts, fallback } =
            toy::measured(&tokenizer, Form::Messages, saying(json!([text, block])));
        (prompts.remove(0).hashes, fallback)
    };
    let (text, fallback) = measured(json!({"type": "text", "text": ""}));
    assert_eq!((text.len(), fallback), (10, None));
    let [one, other] = ["a", "b"].map(|data| measured(json!({"type": "image", "source": {"data": data}})));
    assert!(one.0.starts_with(&text) && other.0.starts_with(&text));
    assert!(one.0[10] != other.0[10] && one.1 == Some(Fallback::Media));
    let (hashes, fallback) = measured(json!({"type": "hologram"}));
    assert!(hashes.starts_with(&text) && fallback == Some(Fallback::Unrenderable));
}

#[test]
fn later_system_messages_move_to_the_front_only_if_the_template_insists() {
    let turns = [("user", "b"), ("system", "c")].map(|(role, content)| json!({"role": role, "content": content}));
    let body = json!({"system": "a".repeat(14), "messages": turns});
    let guard = "{{ raise_exception('late') if m.role == 'system' and not loop.first }}";
    for (guard, ending) in [("", "bc"), (guard, "cb")] {
        let tokenizer = with_template(&format!("{{% for m in messages %}}{guard}{{{{ m.content }}}}{{% endfor %}}"));
        let ids = tokenizer.encode(&("a".repeat(14) + ending));
        assert_eq!(toy::measured(&tokenizer, Form::Messages, body.clone()), toy::exactly(&[ids]));
    }
}

#[test]
fn what_cannot_be_rendered_is_estimated() {
    let tokenizer = with_template("{{ raise_exception('no') if messages[0].content == 'raise' }}");
    for (form, body) in [
        (Form::Chat, saying(json!("raise"))),
        (Form::Chat, saying(json!(5))),
        (Form::Chat, saying(json!([{"type": "hologram"}]))),
        (Form::Chat, json!({"messages": "Hi"})),
        (Form::Chat, json!({"messages": [{"role": "user"}], "chat_template": "Hi"})),
        (Form::Completion, json!({"prompt": [1, -2]})),
        (Form::Completion, json!({"prompt": ["a", {}]})),
    ] {
        let measured = toy::measured(&tokenizer, form, body.clone());
        assert_eq!(measured.fallback, Some(Fallback::Unrenderable), "{body}");
        assert!(measured.prompts[0].tokens > 0, "{body}");
    }
}
