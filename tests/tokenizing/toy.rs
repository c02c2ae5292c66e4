//! Tokenizers small enough to write down, and ways to question them.

use scheduler::blocks::hash_tokens;
use serde_json::{Map, Value, json};
use shard::buffers::{BufferedBytes, Share};
use shard::prompt::{self, Form, Measured, Prompt, Settings, Tokenizer};
use shard::wire::json::Object;
use tempfile::TempDir;

pub const SETTINGS: Settings = Settings { root: 7, media_tokens: 500, max_tokens: usize::MAX, hurry: None };

/// The ids of `<s>` and `</s>`. A byte's id is its value, and merged tokens follow these two.
pub const START: u32 = 256;
pub const END: u32 = 257;

/// A `tokenizer.json` in the style of GPT-2, in which `Ġ` is a space.
pub fn byte_level(merges: &[(&str, &str)]) -> Value {
    let mut stand_ins = 'Ā'..;
    let is_printable = |byte: u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    let bytes = (0..=255).map(|byte| if is_printable(byte) { byte.into() } else { stand_ins.next().unwrap() });
    let mut file = file_of(bytes.map(String::from).collect(), merges);
    file["pre_tokenizer"] = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false});
    file
}

/// A `tokenizer.json` in the style of Llama 2, in which `▁` is a space and has the id of one.
pub fn sentence_piece(merges: &[(&str, &str)]) -> Value {
    let mut file = file_of((0..=255).map(|byte| format!("<0x{byte:02X}>")).collect(), merges);
    let vocabulary = file["model"]["vocab"].as_object_mut().unwrap();
    for (byte, token) in [(b' ', "▁"), (b'a', "a"), (b'b', "b")] {
        vocabulary.insert(format!("<0x{byte:02X}>"), (1000 + u32::from(byte)).into());
        vocabulary.insert(token.into(), byte.into());
    }
    file["model"]["byte_fallback"] = true.into();
    file["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    file
}

fn file_of(mut tokens: Vec<String>, merges: &[(&str, &str)]) -> Value {
    tokens.extend(["<s>".into(), "</s>".into()]);
    tokens.extend(merges.iter().map(|(left, right)| format!("{left}{right}")));
    let vocabulary: Map<String, Value> = tokens.into_iter().zip((0..).map(|id: u32| id.into())).collect();
    let added = [(START, "<s>"), (END, "</s>")].map(|(id, content)| {
        json!({"id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    json!({"version": "1.0", "added_tokens": added, "model": {"type": "BPE", "vocab": vocabulary, "merges": merges}})
}

pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, contents) in files {
        std::fs::write(folder.path().join(name), contents).unwrap();
    }
    folder
}

pub fn load(file: &Value, config: Value, model_type: &str) -> Tokenizer {
    let folder = folder(&[
        ("tokenizer.json", &file.to_string()),
        ("tokenizer_config.json", &config.to_string()),
        ("config.json", &json!({"model_type": model_type}).to_string()),
    ]);
    Tokenizer::load(folder.path(), None).unwrap()
}

pub fn measured(tokenizer: &Tokenizer, form: Form, body: Value) -> Measured {
    measure(tokenizer, form, &Object::parse(&body.to_string()).unwrap())
}

pub fn measure(tokenizer: &Tokenizer, form: Form, body: &Object) -> Measured {
    let mut share = Share::new(&BufferedBytes::default(), None, usize::MAX);
    prompt::finish(prompt::measure(Ok(tokenizer), form, body, SETTINGS, &mut share)).unwrap()
}

pub fn exactly(prompts: &[Vec<u32>]) -> Measured {
    let prompt =
        |ids: &Vec<u32>| Prompt { tokens: ids.len() as u32, hashes: hash_tokens(SETTINGS.root, ids).collect() };
    Measured { prompts: prompts.iter().map(prompt).collect(), fallback: None }
}

/// The prompt of a chat request, read back from the ids of a tokenizer without merges.
pub fn rendered(tokenizer: &Tokenizer, body: Value) -> String {
    let ids = tokenizer.encode_chat(&Object::parse(&body.to_string()).unwrap()).unwrap();
    String::from_utf8(ids.into_iter().map(|id| id.try_into().unwrap()).collect()).unwrap()
}

/// Strings random texts together from `words` and from stretches that come again, and checks that
/// cutting them into cached segments gives the ids of the whole. The tokenizer's chat template must
/// print the first message and nothing else.
pub fn assert_the_cache_changes_no_id(tokenizer: &Tokenizer, words: &[&str]) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut stretch = || (0..random.usize(..60)).map(|_| words[random.usize(..words.len())]).collect();
    let mut stretches: Vec<String> = std::iter::repeat_with(&mut stretch).take(20).collect();
    stretches.extend(words.iter().flat_map(|word| [word.to_string(), format!("{word}{}", "ab a".repeat(20))]));
    for _ in 0..400 {
        let text: String = (0..random.usize(..8)).map(|_| &*stretches[random.usize(..stretches.len())]).collect();
        let body = json!({"messages": [{"role": "user", "content": text}]}).to_string();
        assert_eq!(tokenizer.encode_chat(&Object::parse(&body).unwrap()).unwrap(), tokenizer.encode(&text), "{text:?}");
    }
}

pub const FIRST_MESSAGE: &str = "{{ messages[0].content }}";
