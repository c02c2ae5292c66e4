//! The tokenizers of embedding models, and the forms that their input takes.

use serde_json::json;
use shard::prompt::{Fallback, Form, Tokenizer};

use crate::toy;

/// The ids were recorded from vLLM 0.33. The tokenizer is downloaded on first use.
#[test]
fn word_pieces_are_counted_exactly() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let folder =
        runtime.block_on(expediter::fleet::hub::tokenizer_folder("sentence-transformers/all-MiniLM-L6-v2")).unwrap();
    let input = ["The river ran", "Héllo, WORLD! unaffable 今日は 🦀 [SEP] naïve\ttokenization's 12345"];
    let ids = [
        vec![101, 1996, 2314, 2743, 102],
        vec![
            101, 7592, 1010, 2088, 999, 14477, 20961, 3468, 100, 1864, 1672, 100, 102, 15743, 19204, 3989, 1005, 1055,
            13138, 19961, 102,
        ],
    ];
    let tokenizer = Tokenizer::load(&folder, None).unwrap();
    assert_eq!(toy::measured(&tokenizer, Form::Embedding, json!({"input": input})), toy::exactly(&ids));
}

#[test]
fn a_unigram_model_takes_the_likeliest_pieces() {
    let vocab = json!([["<unk>", 0.0], ["▁", -1.0], ["a", -2.0], ["b", -2.0], ["▁a", -9.0], ["ab", -1.0]]);
    let file = json!({
        "version": "1.0", "added_tokens": [], "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true},
    });
    assert_eq!(toy::load(&file, json!({}), "xlm-roberta").encode("ab a?"), [1, 5, 1, 2, 0]);
}

#[test]
fn conversations_are_estimated_wherever_they_are() {
    let tokenizer = toy::load(&toy::byte_level(&[]), json!({}), "llama");
    let chat = json!([{"role": "user", "content": "word".repeat(100)}]);
    for (body, prompts) in
        [(json!({"input": chat}), 1), (json!({"input": [chat, chat]}), 2), (json!({"messages": chat}), 1)]
    {
        let measured = toy::measured(&tokenizer, Form::Embedding, body);
        assert_eq!((measured.fallback, measured.prompts.len()), (Some(Fallback::Unrenderable), prompts));
        assert!(measured.prompts.iter().all(|prompt| (100..120).contains(&prompt.tokens)));
    }
}
