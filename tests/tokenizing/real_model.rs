//! SmolLM2's tokenizer, which is downloaded on first use, against ids recorded from vLLM 0.33.

use std::sync::LazyLock;

use scheduler::blocks::hash_tokens;
use serde::Deserialize;
use serde_json::value::RawValue;
use shard::json::Object;
use shard::prompt::{Form, Measured, Prompt, Settings, Tokenizer, measure};

const SETTINGS: Settings = Settings { root: 7, media_tokens: 500 };

static SMOL: LazyLock<Tokenizer> = LazyLock::new(|| load(None));

fn load(chat_template: Option<&str>) -> Tokenizer {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let folder = runtime.block_on(expediter::hub::tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct")).unwrap();
    Tokenizer::load(&folder, chat_template).unwrap()
}

#[derive(Deserialize)]
struct Case {
    name: String,
    template: Option<String>,
    path: String,
    request: Box<RawValue>,
    prompt_token_ids: Vec<Vec<u32>>,
}

#[test]
fn every_recorded_request_gets_the_ids_that_vllm_gave_it() {
    let with_tools = load(Some(include_str!("tools-template.jinja")));
    for line in include_str!("token-cases.jsonl").lines() {
        let case: Case = serde_json::from_str(line).unwrap();
        let tokenizer = if case.template.as_deref() == Some("tools-template.jinja") { &with_tools } else { &*SMOL };
        let body = Object::parse(case.request.get()).unwrap();
        let form = if case.path == "/v1/completions" { Form::Completion } else { Form::Chat };
        if form == Form::Chat {
            assert_eq!(tokenizer.encode_chat(&body).as_ref(), case.prompt_token_ids.first(), "{}", case.name);
        }
        let prompt = |ids: &Vec<u32>| Prompt { tokens: ids.len() as u32, hashes: hash_tokens(7, ids).collect() };
        let expected = Measured { prompts: case.prompt_token_ids.iter().map(prompt).collect(), fallback: None };
        assert_eq!(measure(Some(tokenizer), form, &body, SETTINGS), expected, "{}", case.name);
    }
}
