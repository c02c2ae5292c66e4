//! A text that comes again is not read again, and that changes no count or hash.

use fastrand::Rng;
use serde_json::{Value, json};
use shard::prompt::{Form, Tokenizer};
use shard::wire::json::Object;

use crate::toy;

/// Each has a habit of real ones.
const TEMPLATES: [&str; 5] = [
    // It trims, and writes some messages as JSON.
    "{% if tools %}<s>{{ tools | tojson }}</s>{% endif %}{% for m in messages %}<s>{{ m.role }}\n\
     {{ m.content | tojson if m.role == 'tool' else m.content | trim }}</s>{% endfor %}<s>assistant",
    // It drops the thoughts of earlier turns, and looks for a switch.
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content if loop.revindex < 3 else m.content.split('</think>')[-1] }}</s>{% endfor %}\
     {% if '/no_think' in messages[0].content %}<s>quick{% endif %}",
    // It has no token between the system prompt and the first question, and moves the tools to the last.
    "<s>{% for m in messages %}{% if loop.last and tools %}{{ tools | tojson }}{% endif %}{{ m.content }}{{ '' if loop.first else '</s>' }}{% endfor %}",
    // It frames each tool.
    "{% for tool in tools or [] %}<s>{{ tool.function.name }}{{ tool.function.description }}</s>{% endfor %}\
     {% for m in messages %}<s>{{ m.content }}</s>{% endfor %}",
    // It counts the characters.
    "{% for m in messages %}<s>{{ m.content | length }}</s><s>{{ m.content[:300] }}</s>{% endfor %}",
];

fn load(template: &str) -> Tokenizer {
    toy::load(&toy::byte_level(&[("a", "b"), ("Ġ", "a")]), json!({"chat_template": template}), "llama")
}

fn text(random: &mut Rng) -> String {
    let odd = ["</think>", "/no_think", "</s>", "\u{fdd0}", "", "", "", "", "", "", "", ""];
    let (edge, odd) = (*random.choice(&["", " ", "\n"]).unwrap(), *random.choice(&odd).unwrap());
    let words =
        String::from_iter((0..random.usize(..300)).map(|_| *random.choice(&["ab", " a", "\"", "é\n", "b "]).unwrap()));
    format!("{edge}{words}{odd}{}{edge}", random.u32(..))
}

fn conversations(tokenizer: &Tokenizer, seed: u64) {
    let random = &mut Rng::with_seed(seed);
    let systems = [(); 2].map(|()| text(random));
    let tool = |random: &mut Rng| json!({"type": "function", "function": {"name": "f", "description": text(random)}});
    let tools = [Value::Null, json!([tool(random), tool(random), tool(random)])];
    for _ in 0..6 {
        let (system, tools) = (random.choice(&systems).unwrap(), random.choice(&tools).unwrap());
        let mut messages = vec![json!({"role": "system", "content": system})];
        for _ in 0..8 {
            messages.push(json!({"role": random.choice(["user", "assistant", "tool"]), "content": text(random)}));
            let body = json!({"messages": messages, "tools": tools});
            let ids = tokenizer.encode_chat(&Object::parse(&body.to_string()).unwrap()).unwrap();
            for _ in 0..random.usize(1..4) {
                assert!(
                    toy::measured(tokenizer, Form::Chat, body.clone()) == toy::exactly(std::slice::from_ref(&ids)),
                    "seed {seed}"
                );
            }
        }
    }
}

#[test]
fn conversations_that_grow_count_the_same_under_any_template() {
    for template in TEMPLATES {
        let tokenizer = load(template);
        for seed in 0..4 {
            conversations(&tokenizer, seed);
        }
    }
}

#[test]
fn from_the_third_time_on_the_template_is_not_given_the_text() {
    // Only a text's length can show whether the template saw it, and a second message makes that visible.
    let tokenizer = load(
        "<s>{{ messages[0].content }}</s>{% if messages[1] and messages[0].content | length > 100 %}<s>{% endif %}",
    );
    let first = json!({"role": "user", "content": "b".repeat(1_000)});
    let tokens =
        |messages: Value| toy::measured(&tokenizer, Form::Chat, json!({"messages": messages})).prompts[0].tokens;
    assert_eq!([(); 3].map(|()| tokens(json!([first]))), [1_002; 3]);
    assert_eq!(tokens(json!([first, {"role": "user", "content": "b"}])), 1_002);
}
