//! The start of a conversation that comes again is not read again, and that changes no count or hash.

use fastrand::Rng;
use serde_json::{Value, json};
use shard::buffers::{BufferedBytes, Share};
use shard::prompt::{self, Fallback, Form, Measured, Settings, Tokenizer};
use shard::wire::json::Object;

use crate::toy;

const PLAIN: &str = "{% if tools %}<s>{{ tools | tojson }}</s>{% endif %}{% for m in messages %}<s>{{ m.role }}\n\
    {{ m.content | tojson if m.role == 'tool' else m.content | trim }}{{ m.tool_calls | tojson if m.tool_calls }}</s>\
    {% endfor %}<s>assistant";

/// Drops the thoughts before the last question, and writes a run of results as one turn.
const THINKING: &str = "{% set last = namespace(question=messages | length) %}{% for m in messages %}\
    {% if m.role == 'user' and not m.content.startswith('<result>') %}{% set last.question = loop.index %}{% endif %}\
    {% endfor %}{% for m in messages %}{% if m.role == 'tool' %}\
    {% if loop.first or loop.previtem.role != 'tool' %}<s>user{% endif %}<result>{{ m.content }}\
    {% if loop.last or loop.nextitem.role != 'tool' %}</s>{% endif %}\
    {% else %}<s>{{ m.role }}{% if loop.index > last.question %}{{ m.reasoning }}{% endif %}{{ m.content }}</s>\
    {% endif %}{% endfor %}<s>assistant";

/// Each has a habit of real ones.
const TEMPLATES: [&str; 10] = [
    PLAIN,
    THINKING,
    // It shortens all but the last turns.
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content if loop.revindex < 3 else m.content.split('</think>')[-1] }}</s>{% endfor %}",
    // It looks for a switch.
    "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if '/no_think' in messages[0].content %}<s>quick{% endif %}",
    // It has no token between the system prompt and the first question, and moves the tools to the last.
    "<s>{% for m in messages %}{% if loop.last and tools %}{{ tools | tojson }}{% endif %}{{ m.content }}{{ '' if loop.first else '</s>' }}{% endfor %}",
    // It moves the system prompt to the last message.
    "{% for m in messages[1:] %}<s>{{ messages[0].content if loop.last }}{{ m.content }}</s>{% endfor %}",
    // It frames each tool.
    "{% for tool in tools or [] %}<s>{{ tool.function.name }}{{ tool.function.description }}</s>{% endfor %}\
     {% for m in messages %}<s>{{ m.content }}</s>{% endfor %}",
    // It counts the characters.
    "{% for m in messages %}<s>{{ m.content | length }}</s><s>{{ m.content[:300] }}</s>{% endfor %}",
    // It looks through all calls for the name of the one that a result answers.
    "{% for m in messages %}<s>{% if m.role == 'tool' %}{% set found = namespace(name='') %}{% for other in messages %}\
     {% for call in other.tool_calls or [] if call.id == m.tool_call_id %}{% set found.name = call.function.name %}\
     {% endfor %}{% endfor %}{{ found.name }}{% endif %}{{ m.content }}</s>{% endfor %}",
    // It numbers the turns.
    "{% for m in messages %}<s>Round {{ loop.index }}: {{ m.content }}</s>{% endfor %}",
];

fn load(template: &str) -> Tokenizer {
    toy::load(&toy::byte_level(&[("a", "b"), ("Ġ", "a")]), json!({"chat_template": template}), "llama")
}

fn text(random: &mut Rng) -> String {
    let start = *random.choice(&["", "", "", " ", "\n", "<result>", "<s>"]).unwrap();
    let odd = *random.choice(&["</think>", "/no_think", "</s>", "", "", "", "", "", "", ""]).unwrap();
    let end = *random.choice(&["", "", "", " ", "\n", "</s>"]).unwrap();
    let words =
        String::from_iter((0..random.usize(..600)).map(|_| *random.choice(&["ab", " a", "\"", "é\n", "b "]).unwrap()));
    format!("{start}{words}{odd}{}{end}", random.u32(..))
}

/// The model's message, and what answers it.
fn exchange(random: &mut Rng) -> Vec<Value> {
    let mut answer = json!({"role": "assistant", "content": text(random)});
    if random.bool() {
        answer["reasoning"] = text(random).into();
    }
    let results = random.usize(..3);
    if results > 0 {
        let arguments = json!({"text": text(random)}).to_string();
        let call = json!({"id": "call12345", "function": {"name": "f", "arguments": arguments}});
        answer["tool_calls"] = vec![call; results].into();
    }
    let mut messages = vec![answer];
    for _ in 0..results {
        messages.push(json!({"role": "tool", "tool_call_id": "call12345", "content": text(random)}));
    }
    if results == 0 || random.u8(..5) == 0 {
        messages.push(json!({"role": "user", "content": text(random)}));
    }
    if random.u8(..12) == 0 {
        messages.push(json!({"role": random.choice(["system", "developer"]), "content": text(random)}));
    }
    messages
}

/// Conversations that grow, and now and then go back and take another way.
fn assert_memory_changes_nothing(tokenizer: &Tokenizer, seed: u64, name: &str) {
    let random = &mut Rng::with_seed(seed);
    let systems = [(); 2].map(|()| text(random) + &text(random));
    let tool = |random: &mut Rng| {
        let parameters = json!({"type": "object", "properties": {}});
        json!({"type": "function", "function": {"name": "f", "description": text(random), "parameters": parameters}})
    };
    let tools = [Value::Null, json!([tool(random), tool(random)])];
    for _ in 0..4 {
        let system = json!({"role": "system", "content": random.choice(&systems)});
        let tools = random.choice(&tools).unwrap();
        let mut messages = vec![system, json!({"role": "user", "content": text(random)})];
        if random.bool() {
            messages.insert(1, json!({"role": "assistant", "content": "How can I help?"}));
        }
        for _ in 0..8 {
            let body = json!({"messages": messages, "tools": tools});
            let Some(ids) = tokenizer.encode_chat(&Object::parse(&body.to_string()).unwrap()) else { break };
            for _ in 0..random.usize(1..3) {
                let measured = toy::measured(tokenizer, Form::Chat, body.clone());
                assert!(measured == toy::exactly(std::slice::from_ref(&ids)), "seed {seed} of {name}");
            }
            if random.u8(..6) == 0 {
                messages.truncate(random.usize(2..=messages.len()));
            }
            let skipped = usize::from(random.u8(..8) == 0);
            messages.extend(exchange(random).into_iter().skip(skipped));
        }
    }
}

#[test]
fn conversations_that_grow_count_the_same_under_any_template() {
    for template in TEMPLATES {
        let tokenizer = load(template);
        for seed in 0..4 {
            assert_memory_changes_nothing(&tokenizer, seed, template);
        }
    }
}

fn hurried(tokenizer: &Tokenizer, root: u64, messages: &[Value]) -> Measured {
    let body = json!({"messages": messages}).to_string();
    let settings = Settings { root, hurry: Some(Fallback::Behind), ..toy::SETTINGS };
    let mut share = Share::new(&BufferedBytes::default(), None, usize::MAX);
    let body = Object::parse(&body).unwrap();
    prompt::finish(prompt::measure(Ok(tokenizer), Form::Chat, &body, settings, &mut share)).unwrap()
}

/// In a hurry nothing is tokenized, so the hashes that are right show what was remembered.
#[test]
fn earlier_turns_are_known_on_any_thread_but_only_under_their_own_root() {
    for template in [PLAIN, THINKING] {
        let tokenizer = load(template);
        let message = |role, letter: &str| json!({"role": role, "content": letter.repeat(2_000)});
        let mut messages = vec![message("user", "u"), message("assistant", "a"), message("tool", "t")];
        let exact = toy::measured(&tokenizer, Form::Chat, json!({"messages": messages})).prompts.remove(0);
        messages.extend([message("assistant", "b"), message("tool", "v")]);
        let known_blocks = |root| {
            let measured = std::thread::scope(|scope| scope.spawn(|| hurried(&tokenizer, root, &messages)).join());
            let Measured { prompts, fallback } = measured.unwrap();
            assert_eq!(fallback, Some(Fallback::Behind));
            std::iter::zip(&prompts[0].hashes, &exact.hashes).take_while(|(a, b)| a == b).count()
        };
        assert!(known_blocks(toy::SETTINGS.root) >= 6_000 / 16);
        let elsewhere = hurried(&tokenizer, toy::SETTINGS.root + 1, &messages);
        assert!(elsewhere.prompts[0].tokens < 3_000, "{}", elsewhere.prompts[0].tokens);
    }
}

#[test]
fn a_hurried_estimate_never_counts_the_question_of_another_request() {
    let tokenizer = load("<s>{% for m in messages %}{{ m.content }}{{ '' if loop.first else '</s>' }}{% endfor %}<s>");
    let system = json!({"role": "system", "content": "s".repeat(2_000)});
    let question = |text: &str| json!({"role": "user", "content": text});
    toy::measured(&tokenizer, Form::Chat, json!({"messages": [system, question(&"q".repeat(50_000))]}));
    let tokens = hurried(&tokenizer, toy::SETTINGS.root, &[system, question("Hi")]).prompts[0].tokens;
    assert!(tokens < 3_000, "{tokens}");
}
